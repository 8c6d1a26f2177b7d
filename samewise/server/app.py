"""The application: routes, guards, and errors in OpenAI's shape."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from samewise.contracts.errors import SamewiseError
from samewise.engine import Frontend
from samewise.engine.openai import describe_error
from samewise.engine.params import invalid_field
from samewise.server.guards import BoundedRoute, RequireKey
from samewise.server.responses import error_response, json_response
from samewise.server.routes import add_native_routes, add_openai_routes


def create_app(frontend: Frontend) -> FastAPI:
    args = frontend.context.args
    app = FastAPI(title="samewise", version=version("samewise"), redoc_url=None)
    app.router.route_class = BoundedRoute
    add_openai_routes(app, frontend)
    add_native_routes(app, frontend)
    if args.api_key:
        app.add_middleware(RequireKey, key=args.api_key)

    @app.exception_handler(SamewiseError)
    async def refuse(_: Request, error: SamewiseError) -> Response:
        status, body = describe_error(error)
        return json_response(body, status)

    @app.exception_handler(RequestValidationError)
    async def refuse_fields(request: Request, error: RequestValidationError) -> Response:
        in_body = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
        return await refuse(request, invalid_field(in_body))

    @app.exception_handler(HTTPException)
    async def refuse_http(_: Request, error: HTTPException) -> Response:
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    return app
