"""Downloads, and the cache that Hugging Face's own tools share."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CHAT, EXAMPLE, Server, failure
from huggingface_hub import scan_cache_dir, snapshot_download
from mock_hub import MODEL_ID, TOKEN, MockHub
from test_quantised import to_gguf

SHARD_SUFFIX = ".safetensors"


@pytest.fixture
def hub(checkpoint, tmp_path):
    with MockHub(checkpoint("qwen2"), tmp_path / "home") as hub:
        yield hub


def start_model(hub, *flags, model=MODEL_ID, **variables):
    with Server(model, *flags, env=hub.env | variables) as server:
        return server.log


def assert_cache_equals(hub, commit="a" * 40):
    cached = list((hub.cache_directory / "snapshots" / commit).iterdir())
    assert any(path.suffix == SHARD_SUFFIX for path in cached)
    for path in cached:
        assert path.read_bytes() == (hub.commits[commit] / path.name).read_bytes(), path.name
    assert not list(hub.cache_directory.rglob("*.incomplete"))


def disturb_requests(hub, method, name, changes):
    """Applies one of `changes` to each response to a matching request, until none is left."""

    def disturb(request, response):
        if request.method == method and request.name == name and changes:
            changes.pop(0)(response)

    hub.disturb = disturb
    return changes


def get_first_shard(hub):
    return min(path.name for path in hub.commits["a" * 40].glob(f"*{SHARD_SUFFIX}"))


def cut_body(response):
    response.body = response.body[:1000]


def cut_body_without_length(response):
    del response.headers["Content-Length"]
    response.body = response.body[:100]


def corrupt_body(response):
    response.body = response.body[:-1] + bytes([response.body[-1] ^ 1])


def set_status(status, **headers):
    def change(response):
        response.status, response.headers, response.body = status, headers, b""

    return change


def test_the_port_opens_before_the_download_and_the_second_start_needs_no_hub(hub):
    released = threading.Event()
    disturb_requests(hub, "GET", get_first_shard(hub), [lambda _: released.wait(60)])
    with Server(MODEL_ID, env=hub.env, ready=False) as server:
        assert server.call("/health").status == 200
        for reply in (server.call("/ready"), server.call("/v1/models"), server.call(CHAT, EXAMPLE)):
            assert (reply.status, reply.json["error"]["code"]) == (503, "model_loading")
            assert reply.headers["Retry-After"] == "5"
        released.set()
        server.await_log('"ready"')
        assert server.call("/ready").status == server.call(CHAT, EXAMPLE).status == 200
    hub.requests.clear()
    start_model(hub)
    assert not hub.requests


def test_a_gated_or_misspelt_model_is_explained(hub):
    assert "set HF_TOKEN" in failure("--model", MODEL_ID, env=hub.env | {"HF_TOKEN": ""})
    assert "acme/tinny is not a folder, and the hub answered 404" in failure("--model", "acme/tinny", env=hub.env)
    assert "neither a folder nor a hub id" in failure("--model", "./no/such/folder", env=hub.env)


@pytest.mark.parametrize("name", [None, "tokenizer.json"])
def test_a_cut_without_a_content_length_is_resumed(hub, name):
    remaining = disturb_requests(hub, "GET", name or get_first_shard(hub), [cut_body_without_length])
    start_model(hub)
    assert not remaining
    assert_cache_equals(hub)


def test_a_download_with_the_wrong_checksum_is_repeated(hub):
    remaining = disturb_requests(hub, "GET", get_first_shard(hub), [corrupt_body])
    assert "checksum" in start_model(hub) and not remaining
    assert_cache_equals(hub)


def test_truncated_blobs_are_downloaded_again(hub):
    start_model(hub)
    for blob in (hub.cache_directory / "blobs").iterdir():
        os.truncate(blob, blob.stat().st_size // 2)
    start_model(hub)
    assert_cache_equals(hub)


@pytest.mark.parametrize("status", [0, 408, 429, 503])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_transient_failure_is_retried(hub, method, status):
    remaining = disturb_requests(hub, method, "config.json", [set_status(status)])
    start_model(hub)
    assert not remaining


def test_retry_after_is_obeyed(hub):
    disturb_requests(hub, "HEAD", "config.json", [set_status(429, **{"Retry-After": 3})])
    start_model(hub)
    assert hub.requests[1].time - hub.requests[0].time >= 3


def test_retries_end(hub):
    disturb_requests(hub, "HEAD", "config.json", [set_status(503, **{"Retry-After": 0})] * 100)
    message = failure("--model", MODEL_ID, env=hub.env | {"RUST_LOG": "error"})
    assert "cannot download config.json of acme/tiny: the hub answered 503" in message
    assert len(hub.requests) == 6


def test_progress_resets_the_retry_count(hub):
    shard = get_first_shard(hub)
    disturb_requests(hub, "GET", shard, [cut_body] * 7)
    start_model(hub)
    offsets = [request.offset for request in hub.requests if (request.method, request.name) == ("GET", shard)]
    assert offsets == list(range(0, 8000, 1000))
    assert_cache_equals(hub)


def test_a_killed_download_is_resumed(hub):
    shard = get_first_shard(hub)
    disturb_requests(hub, "GET", shard, [cut_body, set_status(429, **{"Retry-After": 60})])
    with Server(MODEL_ID, env=hub.env, ready=False) as server:
        server.await_log("429")
    start_model(hub)
    assert [request.offset for request in hub.requests if request.name == shard][-1] == 1000
    assert_cache_equals(hub)


def add_commit(hub, tmp_path):
    directory = shutil.copytree(hub.commits["a" * 40], tmp_path / "newer")
    for shard in directory.glob(f"*{SHARD_SUFFIX}"):
        shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    hub.commits["b" * 40] = directory


def test_all_files_come_from_one_commit(hub, tmp_path):
    add_commit(hub, tmp_path)
    disturb_requests(hub, "GET", get_first_shard(hub), [lambda _: hub.references.update(main="b" * 40)])
    start_model(hub)
    assert hub.references["main"] == "b" * 40
    assert [path.name for path in (hub.cache_directory / "snapshots").iterdir()] == ["a" * 40]
    assert_cache_equals(hub)


@pytest.mark.parametrize("revision", ["refs/pr/1", "b" * 40])
def test_a_revision_is_downloaded_and_then_starts_offline(hub, tmp_path, revision):
    add_commit(hub, tmp_path)
    hub.references["refs/pr/1"] = "b" * 40
    start_model(hub, "--revision", revision)
    assert_cache_equals(hub, "b" * 40)
    start_model(hub, "--revision", revision, HF_HUB_OFFLINE="1")
    assert not (hub.cache_directory / "refs/main").exists()


def test_a_wrong_revision_is_explained(hub, checkpoint):
    assert "does not have the revision" in failure("--model", MODEL_ID, "--revision", "v9", env=hub.env)
    assert "is not a branch" in failure("--model", MODEL_ID, "--revision", "../x", env=hub.env)
    assert "needs a hub id" in failure("--model", checkpoint("qwen2"), "--revision", "v9")


def test_two_replicas_download_together_where_locks_do_not_exclude(hub, tmp_path):
    (tmp_path / "flock.c").write_text("int flock(int file, int operation) { return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "flock.so", tmp_path / "flock.c"], check=True)
    both_downloading = threading.Barrier(2, timeout=60)

    def cut_when_both_download(response):
        both_downloading.wait()
        cut_body(response)

    disturb_requests(hub, "GET", get_first_shard(hub), [cut_when_both_download] * 2)
    with ThreadPoolExecutor(2) as pool:
        logs = list(pool.map(lambda _: start_model(hub, LD_PRELOAD=str(tmp_path / "flock.so")), range(2)))
    assert not both_downloading.broken and not any("checksum" in log for log in logs)
    assert_cache_equals(hub)


def test_a_token_may_end_in_a_newline_or_come_from_a_file(hub, tmp_path):
    start_model(hub, HF_TOKEN=f"{TOKEN}\n")
    (tmp_path / "secret").write_text(f"{TOKEN}\r\n")
    start_model(hub, HF_TOKEN="", HF_TOKEN_PATH=str(tmp_path / "secret"), HF_HOME=str(tmp_path / "other"))
    assert {request.authorization for request in hub.requests} == {f"Bearer {TOKEN}"}


def test_the_cache_is_shared_with_huggingface_hub_and_serves_offline(hub):
    assert "HF_HUB_OFFLINE is set" in failure("--model", MODEL_ID, env=hub.env | {"HF_HUB_OFFLINE": "true"})
    assert not hub.requests
    start_model(hub)
    cache = hub.cache_directory.parent
    assert not scan_cache_dir(cache).warnings
    assert snapshot_download(MODEL_ID, cache_dir=cache, local_files_only=True).endswith("a" * 40)
    shutil.rmtree(hub.cache_directory / ".no_exist")
    hub.requests.clear()
    start_model(hub, HF_HUB_OFFLINE="1")
    assert not hub.requests


@pytest.mark.parametrize("has_metadata", [False, True])
def test_a_redirect_to_another_origin_is_followed_without_the_token(hub, tmp_path, has_metadata):
    """A mirror redirects everything. The hub redirects a large file to storage, and sends its metadata itself."""
    with MockHub(hub.commits["a" * 40], tmp_path) as target:
        target.token = None

        def redirect(request, response):
            if response.status == 200:
                headers = {"Location": f"{target.url}/{MODEL_ID}/resolve/main/{request.name}", "Content-Length": 0}
                if has_metadata:
                    headers["X-Repo-Commit"] = response.headers["X-Repo-Commit"]
                    headers |= {"X-Linked-ETag": response.headers["ETag"], "X-Linked-Size": len(response.body)}
                set_status(302 if has_metadata else 308, **headers)(response)

        hub.disturb = redirect
        start_model(hub)
    assert {request.authorization for request in target.requests} == {None}
    assert any(request.method == "HEAD" for request in target.requests) != has_metadata
    assert_cache_equals(hub)


def test_a_split_gguf_is_downloaded(checkpoint, tmp_path):
    (tmp_path / "repository").mkdir()
    to_gguf(checkpoint("qwen2"), tmp_path / "repository/tiny.gguf", split_max_tensors=20)
    with MockHub(tmp_path / "repository", tmp_path / "home") as hub:
        start_model(hub, model=f"{MODEL_ID}/tiny-00001-of-00003.gguf")
    assert len({request.name for request in hub.requests if request.method == "GET"}) == 3
