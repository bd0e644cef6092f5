"""From a model's folder to its decoder, and to the driver that runs it."""

from typing import TypeAlias

from vkinfer.core.arguments import Precision
from vkinfer.core.errors import InputError, UnsupportedError
from vkinfer.generation.checkpoints.choice import companions
from vkinfer.generation.checkpoints.matrices import Quantization
from vkinfer.generation.driver import Driver
from vkinfer.generation.exported import ExportedDecoder
from vkinfer.generation.families.transformer import Transformer
from vkinfer.generation.families.weights import NamedWeights, Weights
from vkinfer.generation.folder import Folder
from vkinfer.generation.loading import NOT_SAFETENSORS, check_size
from vkinfer.generation.loading.checkpoint import Checkpoint, SafetensorsFolder
from vkinfer.generation.paged import PagedDecoder
from vkinfer.generation.rotary import with_chosen_tables
from vkinfer.generation.seq2seq.exported import ExportedSeq2Seq
from vkinfer.generation.seq2seq.running import Seq2Seq, Seq2SeqDecoder
from vkinfer.generation.seq2seq.t5 import T5, T5Spec
from vkinfer.generation.step import DecoderStep, with_growing_caches
from vkinfer.gpu import Device
from vkinfer.onnx.loading.loader import load
from vkinfer.runtime import Engine

AnyDecoder: TypeAlias = Transformer | DecoderStep | Seq2Seq


def load_decoder(folder: Folder, precision: Precision, quantize: Quantization | None = None) -> AnyDecoder:
    """Build a model's decoder. Its weights are read when a plan first needs them."""
    if quantize and not isinstance(folder, SafetensorsFolder):
        raise InputError(NOT_SAFETENSORS.format(folder.model))
    if isinstance(folder, Checkpoint):
        if isinstance(folder.spec, T5Spec):
            return T5(folder.spec, NamedWeights(folder.tensors, folder.model, precision, quantize))
        return Transformer(folder.spec, Weights(folder.tensors, folder.spec.family, folder.model, precision, quantize))
    if folder.has_encoder:
        return _load_exported(folder)
    graph = load(folder.model, lambda model: with_chosen_tables(with_growing_caches(model), folder.long_table_row))
    return DecoderStep(graph, folder.cache_heads, folder.head_width, folder.table_switches)


def _load_exported(folder: Folder) -> ExportedSeq2Seq:
    files = [folder.model.with_name(name) for name in companions(folder.model.name)]
    if not files:
        raise UnsupportedError(
            f"{folder.path} holds an encoder and a decoder, so name the decoder's file as Optimum exports it: "
            "decoder_model_merged.onnx or decoder_model.onnx"
        )
    encoder, first = load(files[0]), load(folder.model)
    return ExportedSeq2Seq(encoder, first, first if files[1] == folder.model else load(files[1]))


def has_encoder(decoder: AnyDecoder) -> bool:
    return not isinstance(decoder, DecoderStep | Transformer)


def check_fits(decoder: AnyDecoder, device: Device) -> None:
    """Refuse a decoder whose weights alone are more than all the memory that the device can use."""
    check_size(decoder.nbytes, device, "at least " * isinstance(decoder, DecoderStep | ExportedSeq2Seq))


def driver_of(
    decoder: AnyDecoder, device: Device, precision: Precision, max_batch: int | None, max_cache_tokens: int | None
) -> Driver:
    """Return the driver of a decoder, with the kind of cache that suits it."""
    engine = Engine(device, precision)
    if isinstance(decoder, DecoderStep):
        return Driver(ExportedDecoder(decoder, engine), max_batch)
    if isinstance(decoder, Transformer):
        return Driver(PagedDecoder(decoder, engine, max_cache_tokens), max_batch)
    return Driver(Seq2SeqDecoder(decoder, engine), max_batch)
