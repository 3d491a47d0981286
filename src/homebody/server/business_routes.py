"""What a business asks of the server, with its token."""

from fastapi import FastAPI

from homebody.server.scheduler import Scheduler
from homebody.server.service import Server


def add(app: FastAPI, server: Server, scheduler: Scheduler) -> None:
    pass
