"""A service that loads $EARLY at import, and answers each request with the path of "widget"."""

import os

import safeload

loader = safeload.Loader()
loader.load(os.environ["EARLY"])


def app(environ, start_response):
    start_response("200 OK", [])
    return [loader.load("widget").path.encode()]
