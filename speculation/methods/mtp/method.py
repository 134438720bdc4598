"""`speculation=mtp`: drafts with the MTP layer of a Qwen, GLM or DeepSeek checkpoint."""

from math import ceil

from spd.speculation.method import Method, MethodSetup, Needs
from spd.speculation.methods.eagle.head import StepNetwork
from spd.speculation.methods.eagle.stepping import stepping
from spd.speculation.methods.mtp.network import find_mtp, load_network, mtp_mixer
from spd.stages.errors import InputError
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.weights import SINGLE_FILE, Checkpoint

reads = ("passes",)

COUNT_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")


def has_mtp(setup: MethodSetup) -> bool:
    """Where the weights may not be fetched, and no index lists them, the config is taken at its word."""
    source = setup.source
    raw = source.read_json("config.json")
    if raw.get("random_weights") or not any(map((raw | (raw.get("text_config") or {})).get, COUNT_KEYS)):
        return False
    is_listed = setup.read_weights or source.has_cached(SINGLE_FILE) or source.find(f"{SINGLE_FILE}.index.json")
    return not is_listed or find_mtp(Checkpoint(source), setup.spec) is not None


def from_settings(setup: MethodSetup) -> Method:
    if not has_mtp(setup):
        raise InputError(
            f"{setup.source.name} has no MTP layer, in its config.json or in its weights. Use speculation=auto, or "
            "a Qwen, GLM or DeepSeek checkpoint that has kept the layer."
        )
    spec = setup.spec
    # The layer is counted as unpacked, which it is in most quantised checkpoints.
    stored, active = (
        spec.layer_parameters(spec.num_layers - 1, active=each) + 2 * spec.hidden_size**2 for each in (False, True)
    )
    cached = ceil(mtp_mixer(spec).token_bytes(1) / spec.attention.token_bytes(1))
    needs = Needs(
        taps=[spec.num_layers],
        stored_parameters=stored,
        reads_streams=True,
        cached_layers=cached,
        unproven="The model's MTP layer",
    )
    return stepping("mtp", setup, _network, needs, active + spec.lm_head_cost)


def _network(target: LoadedModel) -> StepNetwork:
    if (names := find_mtp(target.weights, target.spec)) is None:
        raise InputError(f"{target.weights.origin} lacks its MTP layer. Use speculation=lookup.")
    return load_network(names, target)
