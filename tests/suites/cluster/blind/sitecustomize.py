"""On the second node's path: there, what lies under HIDDEN_FOLDER cannot be opened, as on another machine."""

import errno
import os
import sys

_HIDDEN = os.environ["HIDDEN_FOLDER"]


def _hide(event, args):
    if event in ("open", "os.listdir", "os.scandir", "os.chdir") and str(args[0]).startswith(_HIDDEN):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), args[0])


sys.addaudithook(_hide)
