"""Replace e-mail and IP addresses by ones that are reserved for examples."""

import contextlib
import ipaddress
import re
from collections import Counter

_EMAIL = re.compile(r"(?<![A-Za-z0-9._%+-])[A-Za-z0-9._%+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}")
_IP = re.compile(
    r"(?<![A-Za-z0-9.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d|[A-Za-z])"
    r"|(?<![A-Za-z0-9:])[23][0-9A-Fa-f]{3}(?::[0-9A-Fa-f]{0,4}){2,7}(?![A-Za-z0-9:])",
    re.ASCII,
)


def masked(text: str, counts: Counter[str]) -> str:
    """Replace and count the e-mail and public IP addresses. A version such as 1.2.3.4 cannot be told from one."""

    def example(match: re.Match[str]) -> str:
        with contextlib.suppress(ValueError):
            if (address := ipaddress.ip_address(match[0])).is_global:
                counts["ip"] += 1
                return "192.0.2.1" if address.version == 4 else "2001:db8::1"
        return match[0]

    if "@" in text:
        text, count = _EMAIL.subn("email@example.com", text)
        counts["email"] += count
    return _IP.sub(example, text)
