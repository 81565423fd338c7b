import threading

import pytest

from flowrt.schedule.local.pool import Pool
from tests.schedule.processes import printed

EVERY_WAY = """
def use():
    session = load(shards=2, num_threads=2)
    check = lambda outputs: print(np.allclose(outputs[0], np.arctan(x)))
    check(session.run(None, {"x": x}))
    check(next(session.map([{"x": x}])))
    done = threading.Event()
    session.run_async(None, {"x": x}, lambda outputs, *_: (check(outputs), done.set()))
    done.wait()
"""
LATER = {
    "thread": "threading.Thread(target=lambda: (threading.main_thread().join(), use())).start()\n",
    "atexit": "atexit.register(use)\n",
}


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("used_before", [False, True])
def test_runs_work_after_the_main_thread_has_returned(later, used_before):
    program = EVERY_WAY + LATER[later] + "use()" * used_before
    assert printed(program) == ["True"] * 3 * (1 + used_before)


def test_exit_waits_for_async_runs_before_and_after_the_users_handlers():
    program = """
    import time
    session = load()
    def start(word):
        session.run_async(None, {"x": x}, lambda *_: (time.sleep(0.2), print(word)))
    atexit.register(lambda: (print("handler"), start("last")))
    start("first")
    """
    assert printed(program) == ["first", "handler", "last"]


def test_a_job_runs_on_its_caller_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    ran_on = []
    Pool("test", 2).submit(lambda: ran_on.append(threading.get_ident()))
    assert ran_on == [threading.get_ident()]
