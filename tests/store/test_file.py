import os
import random
import tempfile
import threading
import warnings
from pathlib import Path

import pytest

from flowgraph import AgentRearrange, Approval, Flow, StoreError
from helpers import agents
from store.support import asked, echo, output_of, python, sql, stored_run, stored_runs

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, resource limits and file modes")


def chain(model):
    return Flow("a -> b -> ok", [*agents("a b", model=model), Approval("ok")])


def other_database(store):
    store.unlink()
    sql(store, "CREATE TABLE runs (mine)")


def left_by_a_killed_process(*statements):
    def spoil(store):
        code = """
            import os, sqlite3, sys
            connection = sqlite3.connect(sys.argv[1], isolation_level=None)
            for statement in sys.argv[2:]: connection.execute(statement)
            os._exit(0)
        """
        output_of(python(code, store, *statements))

    return spoil


def other_database_with_a_log(store):
    store.unlink()
    left_by_a_killed_process("PRAGMA journal_mode = WAL", "CREATE TABLE runs (mine)")(store)


def replacing(old, new):
    return lambda store: store.write_bytes(store.read_bytes().replace(old, new))


SPOILED = {
    "text": (lambda store: store.write_text("my notes\n" * 50), "not a flowgraph store"),
    "one byte": (lambda store: store.write_text("\n"), "not a flowgraph store"),
    "another database": (other_database, "not a flowgraph store"),
    "another database with a log": (other_database_with_a_log, "not a flowgraph store"),
    "newer": (lambda store: sql(store, "PRAGMA user_version = 99"), "format 99.*Upgrade"),
    "newer in its log": (left_by_a_killed_process("PRAGMA user_version = 99"), "format 99.*Upgrade"),
    "cut short": (lambda store: store.write_bytes(store.read_bytes()[:10_000]), "damaged"),
    "zeroed page": (lambda store: store.write_bytes(store.read_bytes()[:-4096] + bytes(4096)), "damaged"),
    "changed record": (replacing(b"assistant", b"assistent"), "damaged"),
    "changed long text": (replacing(b"b: [", b"b: ("), "damaged"),
    "not text": (replacing(b"assistant", b"assist\xffnt"), "damaged"),
    "changed request": (replacing(b'"tool":null', b'"tool":nul!'), "damaged"),
    "missing table": (lambda store: sql(store, "DROP TABLE records"), "damaged"),
}


@pytest.mark.parametrize("kind", SPOILED)
def test_a_damaged_foreign_or_newer_file_is_refused_and_left_as_it_was(kind, store, stored):
    model, (spoil, message) = echo(), SPOILED[kind]
    chain(model).run("long " * 200, **stored)
    asked(model)
    spoil(store)
    files = {file: file.read_bytes() for file in (store, store.with_name("runs.db-wal")) if file.exists()}
    with pytest.raises(StoreError, match=message) as caught:
        chain(model).resume("x", store, {"ok": True})
    assert str(store) in str(caught.value)
    assert {file: file.read_bytes() for file in files} == files
    assert asked(model) == []


def test_a_flipped_bit_gives_the_right_output_or_a_store_error(store, stored):
    flow = Flow("a -> each(3) { b }", agents("a b", model=echo()))
    output = flow.run("long " * 200, **stored).output
    sound, rng, refused = store.read_bytes(), random.Random(0), 0
    used = [place for place, byte in enumerate(sound) if byte]
    for _ in range(int(os.environ.get("FLOWGRAPH_TEST_FLIPS", "60"))):
        flipped = bytearray(sound)
        flipped[rng.choice(used)] ^= 1 << rng.randrange(8)
        store.write_bytes(flipped)
        try:
            assert flow.resume("x", store).output == output
        except StoreError:
            refused += 1
    assert refused


def test_nothing_is_made_beside_a_file_that_is_no_store(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in (tmp_path / "notes", tmp_path / "notes" / "runs.db", tmp_path):
        with pytest.raises(StoreError, match=path.name):
            Flow("pass").run(store=path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes"]


def test_an_empty_file_or_an_odd_name_makes_a_store(tmp_path):
    path = tmp_path / "a b%20#研究.db"
    path.touch()
    Flow("pass").run(1, store=path, run_id="../ odd/研究")
    assert Flow("pass").resume("../ odd/研究", str(path)).output == 1


@posix_only
@pytest.mark.parametrize("limit", [0, 20_000, 150_000, 300_000])
def test_a_full_disk_is_a_clear_error_and_loses_no_commit(limit, store):
    code = """
        import resource, sys
        from flowgraph import Flow, RunError, StoreError
        ran = []
        async def grow(n): ran.append(n); return n + 1
        flow = Flow("try { loop(max=100) { grow } } else { pass }", [grow])
        flow.run(0, store=sys.argv[1], run_id="earlier")
        ran.clear()
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), most))
        try: flow.run(0, store=sys.argv[1], run_id="x")
        except (RunError, StoreError) as error: message = str(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        assert "runs.db" in message and "full" in message, message
        print(*(flow.run(0, store=sys.argv[1], run_id=name).output for name in ("x", "earlier")), len(ran))
    """
    # The step whose record the disk refused is the only one that may run twice.
    assert output_of(python(code, store, limit)) in ("100 100 100", "100 100 101")
    assert sql(store, "PRAGMA integrity_check") == [("ok",)]


@posix_only
def test_a_read_only_folder_or_file_is_a_clear_error_and_autosave_goes_on_without():
    code = """
        import os, sys, warnings
        from pathlib import Path
        from flowgraph import AgentRearrange, Flow, StoreError
        folder = Path(sys.argv[1])
        Flow("pass").run(store=folder / "runs.db")
        pattern = AgentRearrange({"a": lambda: "fine"}, "a", verbose=False, output_type="final")
        pattern.run("")
        before = (folder / "runs.db").read_bytes()
        for path in folder.iterdir(): path.chmod(0o555 if path.is_dir() else 0o444)
        folder.chmod(0o555)
        if os.getuid() == 0: os.setuid(65534)  # root may write anywhere
        for name in ("runs.db", "new.db"):
            try: Flow("pass").run(store=folder / name)
            except StoreError as error: print(error)
        with warnings.catch_warnings(record=True) as caught:
            print(pattern.run(""), len(caught), (folder / "runs.db").read_bytes() == before)
    """
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        existing, new, last = output_of(python(code, folder, FLOWGRAPH_HOME=folder)).splitlines()
    assert "runs.db cannot be used: it is read-only" in existing
    assert "new.db cannot be used" in new and "Permission denied" in new
    assert last == "fine 1 True"


@posix_only
def test_eight_processes_share_one_new_store(store):
    code = """
        import os, sys, traceback
        from flowgraph import Flow
        async def add(n): return n + 1
        flow = Flow("loop(max=20) { add }", [add])
        for process in range(8):
            if not os.fork():
                try:
                    for run in range(10):
                        assert flow.run(run, store=sys.argv[1], run_id=f"{process}-{run}").output == run + 20
                except BaseException:
                    traceback.print_exc(); os._exit(1)
                os._exit(0)
        assert [os.wait()[1] for _ in range(8)] == [0] * 8
    """
    output_of(python(code, store))
    assert sql(store, "SELECT status, count(*) FROM runs GROUP BY 1") == [("completed", 80)]
    assert sql(store, "SELECT count(*) FROM records") == [(1600,)]


def test_threads_share_one_store(store):
    flow = Flow("loop(max=5) { add }", {"add": lambda n: n + 1})
    threads = [threading.Thread(target=flow.run, args=(n,), kwargs={"store": store}) for n in range(20)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(stored_run(store, run["run_id"])["output"] for run in stored_runs(store)) == list(range(5, 25))


@posix_only
def test_a_live_run_is_refused_until_its_process_dies_even_if_a_fork_of_it_lives_on(store):
    code = """
        import os, sys, time
        from flowgraph import Flow
        def wait():
            if not os.fork(): print("running", flush=True); sys.stdin.read(); os._exit(0)
            time.sleep(600)
        Flow("wait", [wait]).run(store=sys.argv[1], run_id="x")
    """
    flow = Flow("wait", {"wait": lambda: "done"})
    with python(code, store) as process:
        try:
            assert process.stdout.readline() == "running\n"
            with pytest.raises(StoreError, match="already running"):
                flow.resume("x", store)
            assert flow.run(store=store, run_id="y").output == "done"
        finally:
            process.kill()
        process.wait()
        assert flow.resume("x", store).output == "done"


def test_a_live_run_is_refused_in_its_own_process_too(stored):
    def again():
        with pytest.raises(StoreError, match="already running"):
            Flow("pass").run(**stored)
        return "refused"

    assert Flow("again", [again]).run(**stored).output == "refused"


@posix_only
def test_a_child_forked_during_a_run_keeps_its_commits_after_the_parent_leaves(store):
    code = """
        import os, sys
        from flowgraph import Flow
        ready, go = os.pipe(), os.pipe()
        def wait(): os.write(ready[1], b"."); os.read(go[0], 1)
        def die(): os._exit(0)
        def fork():
            if not os.fork():
                Flow("wait -> die", [wait, die]).run(store=sys.argv[1], run_id="child")
            os.read(ready[0], 1)
        Flow("fork", [fork]).run(store=sys.argv[1], run_id="parent")
        os.write(go[1], b".")
        os.wait()
    """
    output_of(python(code, store))
    assert sql(store, "SELECT step FROM records ORDER BY step") == [("fork",), ("wait",)]


@posix_only
def test_the_default_store_is_private_and_nothing_is_written_unless_asked():
    home = Path(os.environ["FLOWGRAPH_HOME"])

    def modes():
        return {path.name: path.stat().st_mode & 0o077 for path in (home, *home.iterdir())}

    Flow("pass").run()
    assert not home.exists()
    assert Flow("modes", [modes]).run(store=True).output.items() >= {"runs.db": 0, "runs.db-wal": 0}.items()
    assert set(modes().values()) == {0}


def test_autosave_keeps_each_run_and_merges_none():
    model = echo()
    team = agents("a b", model=model)
    AgentRearrange(team, "a -> b", verbose=False, autosave=False).run("unsaved")
    pattern = AgentRearrange(team, "a -> b", verbose=False)
    pattern.run("one")
    pattern.run("one")
    pattern.batch_run(["two"])
    listed = [(run.get("task") or run["tasks"], run["status"]) for run in stored_runs(True)]
    assert listed == [(task, "completed") for task in ({"completed": 1}, "one", "one")]
    assert len(model.requests) == 8


def test_autosave_warns_once_and_runs_without_a_store_that_will_not_open():
    default = Path(os.environ["FLOWGRAPH_HOME"], "runs.db")
    default.parent.mkdir()
    default.write_text("no store")
    pattern = AgentRearrange({"a": lambda: "fine"}, "a", verbose=False, output_type="final")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [pattern.run("one"), pattern.run("two"), *pattern.batch_run(["three"])] == ["fine"] * 3
    assert ["will not be saved" in str(warning.message) for warning in caught] == [True]
    assert default.read_text() == "no store"
