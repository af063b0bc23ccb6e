"""A service that first needs libclang in the middle of a request."""

from clang import cindex
from fastapi import FastAPI

app = FastAPI()


@app.get("/parse")
def parse():
    return bool(cindex.Index.create())


@app.get("/health")
def health():
    return "fine"
