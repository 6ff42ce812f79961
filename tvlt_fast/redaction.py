"""Keeps credentials out of the messages that quote another library's error."""

import os
import re

MIN_SECRET_LENGTH = 6  # a shorter value, such as 1 or true, is a switch
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD", re.IGNORECASE)
_SECRET = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # a URL's user and password
    r"|(?<=\?)[\w-]+=\S+"  # its query, where a signature goes
    r"|(?:(?<=Credential=)|(?<=Signature=)|(?<=Bearer ))[^\s,]+"
    r"|(?<=header value ).*"
)


def without_secrets(message: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= MIN_SECRET_LENGTH:
            message = message.replace(value.strip(), "***")
    return _SECRET.sub("***", message)
