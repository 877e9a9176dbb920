import asyncio
import email
import email.policy
import os
import ssl

import pytest
import trustme
from aiosmtpd.smtp import SMTP, AuthResult

from chalkbus.core.errors import ConfigError
from chalkbus.tools.spec.adapter import AdapterError
from tests.support.adapters import call, declare, failure, verdict
from tests.support.ports import unused_port

MAIL = "protocol: smtp\nendpoint: ${SMTP_URL}\nfrom: 客服 <shop@example.com>\n"
NOTE = {"to": "ada@example.com", "subject": "Hello", "body": "Hi"}


class Mailbox:
    def __init__(self):
        self.received = []

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        refusals = {"nobody@example.com": "550 no such user", "later@example.com": "451 try later"}
        envelope.rcpt_tos.append(address)
        return refusals.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.received.append((envelope.rcpt_tos, message))
        if message["Subject"] == "drop":
            server.transport.abort()
        if message["Subject"] == "hang":
            await asyncio.Event().wait()
        return "554 spam" if message["Subject"] == "spam" else "250 OK"


@pytest.fixture
async def serve(monkeypatch):
    servers = []

    async def start(scheme="smtp", tls=None, **options):
        mailbox = Mailbox()
        server = await asyncio.get_running_loop().create_server(
            lambda: SMTP(mailbox, hostname="localhost", **options), "127.0.0.1", 0, ssl=tls
        )
        servers.append(server)
        monkeypatch.setenv("SMTP_URL", f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        return mailbox.received

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


async def test_a_message_arrives_as_it_was_written(serve, tool):
    received = await serve()
    send = await tool(MAIL + "bcc: audit@example.com\nhtml: <p>{body}</p>")
    body = "<b>你好</b>\n.\nBcc: eve@example.com"
    result = await call(send, to="Ada, L. <ada@example.com>", subject="订单 ${HOME}", body=body)
    [(recipients, message)] = received
    assert result == {"message_id": message["Message-ID"], "recipients": 2}
    assert (recipients, message["Bcc"]) == (["ada@example.com", "audit@example.com"], None)
    assert (message["From"], message["Subject"]) == ("客服 <shop@example.com>", "订单 ${HOME}")
    assert message["To"].addresses[0].display_name == "Ada, L."
    assert message.get_body(["plain"]).get_content().splitlines() == body.splitlines()
    assert "<p>&lt;b&gt;你好" in message.get_body(["html"]).get_content()


async def test_no_value_adds_a_header_or_a_recipient(serve, tool):
    received = await serve()
    send = await tool(MAIL)
    for change in (
        {"subject": "Hi\r\nBcc: eve@example.com"},
        {"subject": "Hi\u2028Bcc: eve@example.com"},
        {"subject": "=?utf-8?q?Hi=0D=0ABcc:_eve@example.com?="},
        {"to": "ada@example.com\nBcc: eve@example.com"},
        {"to": "ada@example.com, eve@example.com"},
        {"to": "eve@example.net <ada@example.com>"},
        {"to": "ada"},
    ):
        assert verdict(await failure(send, **NOTE | change)) == ("INVALID_PARAM", "unsent", False)
    assert received == []


async def test_recipients_are_held_to_the_allowed_domains_and_number(serve, tool):
    received = await serve()
    send = await tool(
        MAIL
        + "allow_domains: [Example.com]\nmax_recipients: 2\nsubject: News\nbody: 'Hi {name}'\n"
        + "params: [{name: to, type: array}, {name: name}]"
    )
    assert (await failure(send, to=["a@example.com.example.net"])).code == "PERMISSION_DENIED"
    assert (await failure(send, to=[f"{c}@example.com" for c in "abc"])).code == "INVALID_PARAM"
    await call(send, to=["a@example.com", "b@EXAMPLE.com"])
    assert [recipients for recipients, _ in received] == [["a@example.com", "b@EXAMPLE.com"]]


@pytest.mark.parametrize(
    ("change", "expected", "arrivals"),
    [
        ({"to": "nobody@example.com"}, ("UPSTREAM_ERROR", "refused", False), 0),
        ({"to": "later@example.com"}, ("UPSTREAM_ERROR", "unsent", True), 0),
        ({"subject": "spam"}, ("UPSTREAM_ERROR", "refused", False), 1),
        ({"subject": "drop"}, ("UPSTREAM_ERROR", "unknown", True), 1),
        ({"subject": "hang", "timeout": 1}, ("TIMEOUT", "unknown", True), 1),
    ],
)
async def test_failures_are_told_apart(change, expected, arrivals, serve, tool):
    received = await serve()
    send = await tool(MAIL + "cc: grace@example.com")
    assert (verdict(await failure(send, **NOTE | change)), len(received)) == (expected, arrivals)


async def test_a_server_that_is_down_got_nothing(tool, monkeypatch):
    monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{unused_port()}")
    send = await tool(MAIL)
    assert verdict(await failure(send, **NOTE)) == ("UPSTREAM_ERROR", "unsent", True)
    with pytest.raises(AdapterError):
        await send.health()


@pytest.mark.filterwarnings("ignore:Session.login_data")
async def test_the_login_goes_over_starttls_with_the_callers_password(
    serve, tool, tls, monkeypatch
):
    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=login.password == b"callers-own", handled=False)

    received = await serve(tls_context=tls, auth_required=True, authenticator=check)
    monkeypatch.setenv("SHARED", "the-shared-one")
    monkeypatch.setenv("OWN", "callers-own")
    send = await tool(MAIL + "username: shop\npassword: ${SHARED}\nca_file: ca.pem")
    assert (await failure(send, **NOTE)).status == 535
    await call(send, credentials={"SHARED": "OWN"}, **NOTE)
    assert len(received) == 1


@pytest.mark.filterwarnings("ignore:Session.login_data")
async def test_a_password_leaves_for_another_host_in_clear_only_when_told_to(
    serve, tool, monkeypatch
):
    logins = []

    def accept(server, session, envelope, mechanism, login):
        logins.append(login.password)
        return AuthResult(success=True)

    await serve(auth_require_tls=False, authenticator=accept)
    login = MAIL + "username: shop\npassword: open-sesame\n"
    # The same server, under a spelling that the adapter takes for another host.
    elsewhere = login.replace("${SMTP_URL}", os.environ["SMTP_URL"].replace("127.0.0.1", "127.1"))
    error = await failure(await tool(elsewhere), **NOTE)
    assert ("STARTTLS" in error.message, error.outcome, logins) == (True, "unsent", [])
    await call(await tool(elsewhere + "starttls: never"), **NOTE)
    await call(await tool(login), **NOTE)
    assert logins == [b"open-sesame"] * 2


async def test_tls_is_verified_and_may_be_required(serve, tool, tls):
    await serve("smtps", tls)
    await (await tool(MAIL + "ca_file: ca.pem")).health()
    assert verdict(await failure(await tool(MAIL), **NOTE)) == ("UPSTREAM_ERROR", "unsent", False)
    await serve()
    assert "STARTTLS" in (await failure(await tool(MAIL + "starttls: always"), **NOTE)).message


@pytest.mark.parametrize(
    ("keys", "words"),
    [("to: ada", "not one email address"), ("subject: Order {id}", "'id' has no parameter")],
)
def test_a_mistake_in_the_declaration_shows_with_no_server(keys, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        declare(tmp_path, MAIL + keys)


async def test_attachments_keep_their_bytes_and_names(serve, tool):
    received = await serve()
    send = await tool(MAIL + "attachments: '{attachments}'")
    file = {"base64": "3q2+7w==", "content_type": "application/pdf", "filename": "发票.pdf"}
    for broken in ({"base64": "?"}, {"filename": "a\r\nBcc: eve@example.com"}):
        assert (await failure(send, **NOTE, attachments=[file | broken])).code == "INVALID_PARAM"
    await call(send, **NOTE, attachments=[file])
    [(_, message)] = received
    [part] = message.iter_attachments()
    assert (part.get_filename(), part.get_content_type()) == ("发票.pdf", "application/pdf")
    assert part.get_content() == b"\xde\xad\xbe\xef"
