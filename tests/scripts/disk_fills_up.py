"""A patch that simulates a full disk: every save after the first six fails with ENOSPC."""

import errno
import itertools
import os

from ehs_repro.worker.planting import around_save

written = itertools.count()


def until_full(save, tensors, path):
    if next(written) >= 6:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
    save(tensors, path)


around_save(until_full)
