"""HTTP plumbing that the services and their clients share. It needs the `server` extra."""

from homebody import extras

extras.require("server", "httpx")
