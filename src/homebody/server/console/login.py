"""Who may see the console.

Guarantees: a pass is valid only for its purpose and until its time, and only the secret's holder
can make one. Nothing is stored, so every server with the secret accepts it, and a new secret ends
all of them.
The caller owes a random secret of 32 bytes, and a limit on attempts.
"""

import hmac
import re
import time
from dataclasses import dataclass, field
from typing import Literal

ROOT = "/console"
Purpose = Literal["session", "link"]
SECONDS: dict[Purpose, int] = {"session": 8 * 3600, "link": 300}


@dataclass(frozen=True)
class Login:
    secret: bytes = field(repr=False)
    tls: bool = False  # whether browsers reach the server by HTTPS, perhaps through a proxy

    def is_secret(self, typed: str) -> bool:
        return hmac.compare_digest(typed.strip().lower().encode(), self.secret.hex().encode())

    def issue(self, purpose: Purpose) -> str:
        return self._signed(purpose, int(time.time()) + SECONDS[purpose])

    def admits(self, purpose: Purpose, shown: str) -> bool:
        if not (parts := re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", shown)):
            return False
        expires = int(parts[1])
        return hmac.compare_digest(shown, self._signed(purpose, expires)) and time.time() < expires

    def link(self) -> str:
        """A path that logs its visitor in, and does not give the secret away."""
        return f"{ROOT}/enter?link={self.issue('link')}"

    def _signed(self, purpose: Purpose, expires: int) -> str:
        claim = f"homebody/console-{purpose}/1\n{expires}".encode()
        return f"{expires}.{hmac.digest(self.secret, claim, 'sha256').hex()}"
