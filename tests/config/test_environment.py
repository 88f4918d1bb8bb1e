import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import pytest

from hybridrl.config import ConfigError, load_config
from hybridrl.errors import HybridRLError
from tests.runs import train


def test_verls_own_switch_is_pointed_out_and_a_wrong_level_refused(monkeypatch):
    monkeypatch.setenv("VERL_USE_MODELSCOPE", "true")
    assert "VERL_USE_MODELSCOPE is not read. Set HYBRIDRL_USE_MODELSCOPE." in load_config([]).notices
    monkeypatch.setenv("HYBRIDRL_LOGGING_LEVEL", "loud")
    with pytest.raises(ConfigError, match="HYBRIDRL_LOGGING_LEVEL takes"):
        load_config([])


@pytest.mark.slow
def test_modelscopes_client_fetches_the_models_of_a_run(tmp_path, tiny, monkeypatch):
    pytest.importorskip("modelscope_hub")
    files = {path.name: path.read_bytes() for path in Path(tiny()).iterdir()}
    listed = [{"Path": name, "Size": len(b), "Sha256": hashlib.sha256(b).hexdigest()} for name, b in files.items()]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            url, body = urlparse(self.path), b""
            if url.path.endswith("/models/some/tiny/repo/files"):
                body = json.dumps({"Code": 200, "Data": {"Files": listed}}).encode()
            elif url.path.endswith("/models/some/tiny/repo"):
                body = files[parse_qs(url.query)["FilePath"][0]]
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HYBRIDRL_USE_MODELSCOPE", "True")
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        for name in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME"):
            monkeypatch.setenv(name, str(tmp_path / name))
        try:
            run = train(tmp_path / "run", "some/tiny", "algorithm.adv_estimator=gae", "trainer.total_training_steps=1")
            with pytest.raises(HybridRLError, match="Cannot download some/other from ModelScope"):
                train(tmp_path / "other", "some/other")
        finally:
            server.shutdown()
    assert 0 < max(change.abs().max() for change in run.change(tiny()).values()) < 0.1
