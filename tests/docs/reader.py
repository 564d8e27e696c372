"""Someone who follows a page from top to bottom, with every backend replaced by a mock on loopback."""

import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import uvicorn
import yaml
from prometheus_client.parser import text_string_to_metric_families

from proberoute.cli.app import app
from proberoute.lab.tables import read_prompts, read_results
from proberoute.router.config import load_config
from tests.deploy.programs import program
from tests.probes.planted import TRAINING_EASY, TRAINING_HARD, planted_probe
from tests.server.mock_backend import MockBackend, answer
from tests.server.replies import completion
from tests.server.rig import eventually, request_body

GATEWAY = "http://127.0.0.1:8000"  # as the manual writes it
RIGHT, WRONG = "The answer is 7.", "The answer is 8."
PROMPTS = [
    text for pair in zip(TRAINING_EASY[:50], dict.fromkeys(TRAINING_HARD), strict=False) for text in pair
]
FEW = 32  # enough to train on
CONFIG = Path("router.yaml")
USUAL_SETTINGS = {
    "backends": [
        {"name": "cheap", "base_url": "https://api.openai.com/v1", "model": "gpt-5.4-mini"},
        {"name": "strong", "base_url": "https://api.openai.com/v1", "model": "gpt-5.5"},
    ]
}


class Models(MockBackend):
    """Only gpt-5.5 can prove things. Any model judges without fault."""

    listed = ()  # the backends of the config in use

    def _usual(self, seen):
        if seen.path == "/models":
            return answer({"data": [{"id": each["model"]} for each in self.listed if "model" in each]})
        if seen.path != "/chat/completions" or seen.body.get("stream"):
            return super()._usual(seen)
        is_first = seen.body["messages"][-1]["content"] == PROMPTS[0]  # the one that a page gives feedback on
        return answer(completion(self._reply(seen.body)) | {"id": "chatcmpl-abc" if is_first else "other"})

    def _reply(self, body):
        asked = body["messages"][-1]["content"]
        if '"answer_a"' in asked:
            first, second = (json.loads(asked)[f"answer_{side}"] for side in "ab")
            return "VERDICT: " + {(True, True): "BOTH", (True, False): "A", (False, True): "B"}.get(
                (first == RIGHT, second == RIGHT), "NEITHER"
            )
        if re.search("Yes or No", str(body["messages"]), re.IGNORECASE):
            return "Yes" if len(asked) % 2 else "No"
        return WRONG if "Prove" in asked and body["model"] != "gpt-5.5" else RIGHT


class Reader:
    """Commands run in this process, since each new one would spend seconds on imports."""

    def __init__(self, models, http, capsys, monkeypatch):
        self._models, self._http, self._capsys = models, http, capsys
        self._server = self._serving = None
        monkeypatch.setattr("signal.signal", lambda *_: None)  # `serve` runs in a thread
        start = uvicorn.Server.startup

        async def remember(server, sockets):
            await start(server, sockets)
            self._server, self._url = server, f"http://127.0.0.1:{sockets[0].getsockname()[1]}"

        monkeypatch.setattr(uvicorn.Server, "startup", remember)
        self._bring_files()

    def follow(self, block):
        if block.file:
            Path(block.file).write_text(block.text)
        else:
            getattr(self, f"_{block.language}")(block)

    def stop_gateway(self):
        if self._server:
            self._server.should_exit = True
            self._serving.result(60)
            self._server = None

    def _bring_files(self):
        """What the pages take for granted."""
        tasks = ["first"] * 50 + ["second"] * 50
        prompts = pl.DataFrame({"prompt": PROMPTS, "reference": 7, "task": tasks, "order_number": "7"})
        prompts.head(FEW).write_csv("prompts.csv")
        results = prompts.join(pl.DataFrame({"model": ["cheap", "strong"]}), how="cross")
        is_strong = pl.col("model") == "strong"
        is_right = is_strong | pl.col("prompt").is_in(TRAINING_EASY)
        results.with_columns(
            score=is_right.cast(int),
            response=pl.when(is_right).then(pl.lit(RIGHT)).otherwise(pl.lit(WRONG)),
            output_tokens=100,
            cost_usd=pl.when(is_strong).then(1e-3).otherwise(1e-4),
        ).write_parquet("results.parquet")
        planted_probe(Path("probe"))
        self._settings = {}
        self._configure(USUAL_SETTINGS)

    def _yaml(self, block):
        self._configure(yaml.safe_load(block.text))

    def _configure(self, settings):
        """A whole config replaces router.yaml, and a part is added to it."""
        self._settings = settings if "backends" in settings else self._settings | settings
        CONFIG.write_text(json.dumps(self._settings))
        load_config(CONFIG)  # as the page has it; from here on, it names nothing but the mock
        local = {key: value for key, value in self._settings.items() if key not in ("store", "encoder")}
        if "capture" in local:
            local["capture"] = {"sample_rate": 1}  # less traffic is needed
        CONFIG.write_text(re.sub(r'(?<="base_url": ")[^"]+', self._models.url, json.dumps(local)))
        self._models.listed = local["backends"]

    def _sh(self, block):
        for line in block.commands:
            command, _, piped = self._aimed(line).removeprefix("uv run ").partition(" | ")
            words = shlex.split(command, comments=True)
            if words[:2] == ["proberoute", "serve"]:
                self._serve(words[1:])
            elif words[0] == "proberoute":
                self._capsys.readouterr()
                assert not app(words[1:], standalone_mode=False), self._capsys.readouterr().out
                if piped:
                    self._shell(piped, self._capsys.readouterr().out)
            else:
                self._shell(self._aimed(line))

    def _shell(self, command, given=""):
        program(command.split()[0])
        script = f"curl() {{ command curl --fail --noproxy '*' \"$@\"; }}; {command}"
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], input=given, text=True, check=True)

    def _python(self, block):
        exec(self._aimed(block.text), {})

    def _csv(self, block):
        Path("example.csv").write_text(block.text)
        (read_results if "score" in block.text.partition("\n")[0] else read_prompts)(Path("example.csv"))

    def _promql(self, block):
        exposition = self._http.get(self._aimed(f"{GATEWAY}/metrics")).text
        families = {family.name for family in text_string_to_metric_families(exposition)}
        assert set(re.findall(r"(proberoute_\w+?)(?:_total)?\b", block.text)) <= families

    def _serve(self, arguments):
        self.stop_gateway()
        assert "--config" in arguments or "--cheap" in arguments
        mock = ["--base-url", self._models.url] if "--cheap" in arguments else []
        thread = ThreadPoolExecutor(1)
        self._serving = thread.submit(app, [*arguments, *mock, "--port", "0"], standalone_mode=False)
        thread.shutdown(wait=False)
        eventually(lambda: self._server or self._serving.done())
        assert self._server, self._serving.result()
        for prompt in PROMPTS[: FEW if "capture" in self._settings else 1]:
            reply = self._http.post(f"{self._url}/v1/chat/completions", json=request_body(prompt))
            assert reply.status_code == 200
        feedback = {"id": reply.headers["x-proberoute-request-id"], "score": 1}
        self._http.post(f"{self._url}/v1/feedback", json=feedback).raise_for_status()  # waits for the record

    def _aimed(self, text):
        """With the gateway's real address, and no other."""
        assert "://" not in text.replace(GATEWAY, ""), f"an example may call only {GATEWAY}"
        if GATEWAY not in text:
            return text
        if not self._server:
            self._serve(["serve", "--config", str(CONFIG)])
        return text.replace(GATEWAY, self._url)
