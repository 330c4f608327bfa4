"""Interrupts a call at each place where Python may run a signal's handler."""

import sys
from itertools import count


def interrupt_everywhere(call):
    """Yields after each interrupted run, while its traceback is still alive, as in a notebook."""

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code is not here and next(events) == moment:
            raise KeyboardInterrupt

    here = interrupt_everywhere.__code__
    for moment in count():
        events = count()
        try:
            sys.setprofile(interrupt)
            call()
        except KeyboardInterrupt:
            sys.setprofile(None)
            yield
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            assert moment, "nothing was interrupted"
            return
