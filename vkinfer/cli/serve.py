"""`vkinfer serve`: serve a model over HTTP, with the API of OpenAI."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import vkinfer
from vkinfer.cli.language import add_model_options
from vkinfer.cli.options import positive
from vkinfer.core.errors import InputError, UnsupportedError
from vkinfer.core.text import printable
from vkinfer.serving.errors import log
from vkinfer.serving.settings import JSON_BYTES, KEY_VARIABLE, MIB, POOLINGS, UPLOAD_BYTES, Settings

_LANGUAGE_OPTIONS = ("quantize", "max_batch", "max_cache_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add = parser.add_argument
    count: dict[str, Any] = {"type": positive, "metavar": "N"}
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--port", type=int, default=Settings.port, metavar="N", help="default: %(default)s; 0 takes any that is free")
    add("--host", default=Settings.host, metavar="ADDRESS", help="default: %(default)s; any but loopback needs a key")
    add(
        "--api-key",
        metavar="KEY",
        help=f"what clients must send; other users can see it here, but not in {KEY_VARIABLE}",
    )
    add("--name", help="what clients call the model (default: its name on the hub, or that of its folder or file)")
    add("--allow-host", metavar="NAME", help="a further name by which clients may reach the server", **repeated)
    add("--allow-origin", metavar="ORIGIN", help="a site whose pages may call the server", **repeated)
    add("--max-requests", default=Settings.max_requests, help="running and queued (default: %(default)s)", **count)
    sizes = f"default: {JSON_BYTES // MIB}, or {UPLOAD_BYTES // MIB} for audio"
    add("--max-request-mib", help=f"the size of a request ({sizes})", **count)
    add("--stall-seconds", default=Settings.stall_seconds, help="until a client is dropped (default: 30)", **count)
    add("--max-batch", help="the most answers that a language model writes at once", **count)
    add("--max-cache-tokens", help="the most tokens in a language model's KV cache", **count)
    add("--pooling", choices=POOLINGS, help="for an embedding model whose files do not state it")


def run(args: argparse.Namespace) -> int:
    settings = Settings(
        host=args.host,
        port=args.port,
        api_key=os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key,
        allowed_hosts=args.allow_host,
        allowed_origins=args.allow_origin,
        max_requests=args.max_requests,
        max_request_bytes=args.max_request_mib and args.max_request_mib * MIB,
        stall_seconds=args.stall_seconds,
    )
    try:
        from vkinfer.generation.loading.hub import hub_name
        from vkinfer.serving.app import App
        from vkinfer.serving.server import listen, make_server, url_of
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'serving needs {error.name}: pip install "vkinfer[serve]"') from None
    name = args.name or (args.model if hub_name(args.model) else Path(os.path.abspath(args.model)).name)
    # A port that is taken is reported before the model is loaded.
    with listen(settings) as listener, closing(_open(args)) as model:
        _warm_up(model)
        app = App(model, name, settings)
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
        served = ", ".join(path.removeprefix("/v1/") for path in app.paths)
        print(f"Serving {printable(name)} at {url_of(listener)} ({served}). Ctrl-C ends it.", flush=True)
        make_server(app, settings).run([listener])
    return 0


def _open(args: argparse.Namespace) -> Any:
    """Load the model as the kind that its files show."""
    from vkinfer.serving.encoder import Encoder
    from vkinfer.serving.kinds import find_encoder
    from vkinfer.speech.model import is_speech_model

    common = {"device": args.device, "precision": args.precision}
    options = {name: getattr(args, name) for name in _LANGUAGE_OPTIONS if getattr(args, name) is not None}
    is_speech = args.pooling is None and is_speech_model(args.model)
    file = None if is_speech else find_encoder(args.model, is_known=args.pooling is not None)
    if file is None and not is_speech:
        return vkinfer.LanguageModel(args.model, **common, **options)
    if options:
        raise InputError(f"--{min(options).replace('_', '-')} is for language models, and {args.model} is not one")
    if file is not None:
        return Encoder(file, args.pooling, **common)
    if importlib.util.find_spec("av") is None:
        raise UnsupportedError('reading audio needs av: pip install "vkinfer[audio]"')
    return vkinfer.SpeechModel(args.model, **common)


def _warm_up(model: object) -> None:
    """Run a small request, which uploads the weights. An `Encoder` has done that as it opened."""
    from vkinfer.speech.spectrogram import RATE

    if isinstance(model, vkinfer.LanguageModel):
        list(vkinfer.generate(model, model.encode("a", raw=True)[:1], max_tokens=1))
    elif isinstance(model, vkinfer.SpeechModel):
        # Silence would not be decoded. At the highest temperature, a window is decoded only once.
        list(vkinfer.transcribe(model, np.sin(np.arange(RATE // 4) / 10), temperature=1))
