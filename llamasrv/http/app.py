"""The routes, and the socket that serves them."""

import socket
import ssl

from aiohttp import web

from llamasrv.config import Config
from llamasrv.http import completion, embedding, static, status, tokens
from llamasrv.http.access import add_cors_headers, guard
from llamasrv.http.request_log import UnparsedRequestLogger, log_request
from llamasrv.http.responses import answer_errors
from llamasrv.http.service import SERVICE, Service

_BACKLOG = 1024


def build_app(service: Service) -> web.Application:
    app = web.Application(
        middlewares=[log_request, answer_errors, guard], client_max_size=service.config.max_body << 20
    )
    app[SERVICE] = service
    app.on_response_prepare.append(add_cors_headers)
    for table in (status.routes, tokens.routes, completion.routes, embedding.routes, static.routes):
        for route in table:
            assert isinstance(route, web.RouteDef)
            app.add_routes([web.route(route.method, service.config.api_prefix + route.path, route.handler)])
    return app


async def listen(service: Service) -> int:
    """Start serving, and give the port."""
    config = service.config
    tls = _tls(config)
    family, _, _, _, address = min(socket.getaddrinfo(config.host or None, config.port, flags=socket.AI_PASSIVE))
    listener = socket.create_server(address, family=family, dualstack_ipv6=config.host == "::")
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # only the system can see a client stall behind the socket's buffer
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * config.timeout)
    runner = web.AppRunner(
        build_app(service),
        handler_cancellation=True,
        keepalive_timeout=config.timeout,
        access_log_class=UnparsedRequestLogger,
    )
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
    return int(listener.getsockname()[1])


def _tls(config: Config) -> ssl.SSLContext | None:
    if not config.ssl_cert_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.ssl_cert_file, config.ssl_key_file, password="")
    except OSError as error:
        files = f"{config.ssl_cert_file} and {config.ssl_key_file}"
        raise OSError(f"{files} are not a PEM certificate and its unencrypted key: {error}") from None
    return context
