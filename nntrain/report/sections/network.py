"""The section that shows the layers of each distinct architecture in a model."""

from markupsafe import Markup

from nntrain.formatting import format_shape
from nntrain.model.model import Model
from nntrain.network.network import Network, get_input_shape
from nntrain.report.markup import Section, format_count, render_tag

MAX_LAYER_BOXES = 24
TRAILING_LAYER_BOXES = 2  # the last layers of a deeper network are shown too


def build_network_section(model: Model) -> Section:
    """Build a diagram for each architecture in `model`. The mixture weights are listed unless they are all equal."""
    groups = _group_by_architecture(model)
    has_unequal_weights = len({member.weight for member in model.members}) > 1 and not model.metrics.get("portfolio")
    content = []
    for indices in groups:
        network = model.members[indices[0]].network
        if len(groups) > 1:
            heading = f"{format_count(len(indices), 'member')} with {_describe_size(network)}"
            if name := model.members[indices[0]].candidate:
                heading = f"{name}: {heading}"
            content.append(render_tag("h3", heading, class_="subheading"))
        content.append(_render_layers(model, network))
        if has_unequal_weights:
            weights = ", ".join(f"{model.member_weights[index]:.1%} (member {index + 1})" for index in indices)
            content.append(render_tag("p", render_tag("small", f"Mixture weights: {weights}.")))
    return Section("Network", _describe_members(model, len(groups)), content)


def _describe_members(model: Model, architecture_count: int) -> str:
    member_count = len(model.members)
    if architecture_count > 1:
        return f"An ensemble of {member_count:,} networks with {architecture_count:,} architectures."
    size = _describe_size(model.primary_member.network)
    return f"An ensemble of {member_count:,} such networks, each with {size}." if member_count > 1 else f"{size}."


def _group_by_architecture(model: Model) -> list[list[int]]:
    """Return the indices of the members of each distinct architecture, in order of first occurrence."""
    architectures = [(member.candidate, member.architecture) for member in model.members]
    groups: dict[int, list[int]] = {}
    for index, architecture in enumerate(architectures):
        groups.setdefault(architectures.index(architecture), []).append(index)
    return list(groups.values())


def _describe_size(network: Network) -> str:
    return format_count(network.parameter_count, "parameter")


def _render_layers(model: Model, network: Network) -> Markup:
    boxes = [
        _render_layer_box(layer.title, format_shape(layer.shape), layer.parameters)
        for layer in network.summarize_layers()
    ]
    if (omitted_count := len(boxes) - MAX_LAYER_BOXES) > 1:
        placeholder = _render_layer_box(f"{omitted_count:,} more layers", "\N{HORIZONTAL ELLIPSIS}")
        boxes[MAX_LAYER_BOXES - TRAILING_LAYER_BOXES : -TRAILING_LAYER_BOXES] = [placeholder]
    schema = model.encoder.schema
    layout = "channels first" if schema.shape else f"from {format_count(len(schema.columns), 'column')}"
    input_box = _render_layer_box(f"inputs, {layout}", format_shape(get_input_shape(network.input_spec)))
    return render_tag("ol", input_box, boxes, class_="layers")


def _render_layer_box(title: str, shape: str, parameter_count: int = 0) -> Markup:
    """Render one layer. `title` is its type, optionally followed by a comma and its options."""
    layer_type, _, options = title.partition(", ")
    return render_tag(
        "li",
        render_tag("span", layer_type),
        render_tag("b", shape),
        render_tag("small", options) if options else None,
        render_tag("small", format_count(parameter_count, "parameter")) if parameter_count else None,
        class_="has-parameters" if parameter_count else None,
    )
