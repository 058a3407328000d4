"""Checks that configs treat every typed op alike. The tests take their ops from the schema, so a new op is covered."""

from pathlib import Path

import pytest
from google.protobuf import text_format

from convnet.formats.pbtxt import limits, schema
from convnet.formats.pbtxt.definition import definition_of, first_difference
from convnet.formats.pbtxt.freezing import freeze
from convnet.formats.pbtxt.ignored import ignored_settings
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.schema import has_trainable_weights
from convnet.formats.pbtxt.ties import edges_by_name, owners_of, with_settings_of
from convnet.formats.pbtxt.writer import model_text, set_from
from convnet.support.errors import ConvnetError

LAYERS = """\
name: "net" seed: 1
layer { name: "a" num_channels: 4 image_size_y: 3 image_size_x: 2 } layer { name: "b" } layer { name: "c" }
"""


@pytest.fixture(params=schema.OP_FIELDS)
def op(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def model_with(first, second="edge_type: IDENTITY"):
    edges = f'edge {{ source: "a" dest: "b" {first} }}\nedge {{ source: "b" dest: "c" {second} }}\n'
    return text_format.Parse(LAYERS + edges, schema.Model())


def read(text):
    Path("net.pbtxt").write_text(text)
    return read_config("net.pbtxt", schema.Model)


def attributes(op):
    """Yields the name of each of the op's attributes, and its text with a value other than the default."""
    message = getattr(schema.Edge(), op)
    for field in message.DESCRIPTOR.fields:
        default = getattr(message, field.name)
        if field.enum_type:
            value = next(value.name for value in field.enum_type.values if value.number != default)
        else:
            value = str(not default).lower() if isinstance(default, bool) else 7
        yield field.name, f"{op} {{ {field.name}: {value} }}"


def test_an_op_survives_writing_and_reading(op):
    for text in (f"{op} {{ }}", *(text for _, text in attributes(op))):
        model = model_with(text)
        assert read(model_text(model)) == model and schema.edge_kind(model.edge[0]) == op.upper()
        assert not list(ignored_settings(model))
    set_from(edge := schema.Edge(), {op: {}})
    assert edge.WhichOneof("op") == op


def test_only_a_scalar_attribute_may_be_infinite_and_none_may_be_nan(op):
    message = getattr(schema.Edge(), op)
    for name in (field.name for field in message.DESCRIPTOR.fields if field.type == field.TYPE_FLOAT):
        model = model_with(f"{op} {{ {name}: -inf }}")
        if isinstance(getattr(message, name), float):
            assert read(model_text(model)) == model
        else:
            with pytest.raises(ConvnetError, match=f"{op}: {name} is -inf"):
                read(model_text(model))
        with pytest.raises(ConvnetError, match=f"{op}: {name} is nan"):
            read(model_text(model).replace("-inf", "nan"))
    with pytest.raises(ConvnetError, match="init_wt is inf"):
        read(model_text(model_with(f"{op} {{ }} init_wt: inf")))


def test_misplaced_ops_get_a_remedy(op):
    other = next(name for name in schema.OP_FIELDS if name != op)
    for fields, remedy in [
        (f"edge_type: {op.upper()}", f"write {op} {{ }} in place of the edge_type"),
        (f"{op} {{ }} {other} {{ }}", f"has {op} and {other}; remove one"),
    ]:
        with pytest.raises(ConvnetError, match=f"line 3: .*{remedy}"):
            read(f'{LAYERS}edge {{ source: "a" dest: "b" {fields} }}')


def test_no_field_name_needs_two_spellings():
    """The parser changes the case of enum and bool values by the field's name alone."""
    fields = [field for message in schema.DESCRIPTOR.message_types_by_name.values() for field in message.fields]
    enums, bools, strings = (
        {field.name for field in fields if field.type == kind}
        for kind in (fields[0].TYPE_ENUM, fields[0].TYPE_BOOL, fields[0].TYPE_STRING)
    )
    assert not enums & bools and not (enums | bools) & strings


def test_limits_hold_for_attributes_by_name(op, monkeypatch):
    for name, text in attributes(op):
        if text.endswith(" 7 }"):
            monkeypatch.setattr(limits, "_LIMIT_BY_FIELD", {name: 6})
            with pytest.raises(ConvnetError, match=f"edge 'a:b': {op}: {name} is 7.*over the limit of 6"):
                limits.check_config(model_with(text))


@pytest.mark.parametrize("field", ["kernel_size: 3", "groups: 2", "has_no_bias: true", "engine: NATIVE"])
def test_the_fields_of_edge_types_are_reported_as_ignored(op, field):
    (sentence,) = ignored_settings(model_with(f"{op} {{ }} {field}"))
    assert sentence == f"edge 'a:b': {field.split(':')[0]} has no effect with the op {op}."


@pytest.mark.parametrize(
    ("text", "has_parameters", "learns"),
    [("clip { }", False, False), ("scale { per_element: true }", True, False), ("layer_norm { }", True, True)],
)
def test_only_trainable_parameters_use_optimizers_and_are_frozen(text, has_parameters, learns):
    model = model_with(f"{text} init_wt: 2 weight_optimizer {{ epsilon: 0.1 }} bias_optimizer {{ epsilon: 0.2 }}")
    ignored = [sentence.split()[2] for sentence in ignored_settings(model)]
    assert ignored == ["init_wt"] * (not has_parameters) + ["weight_optimizer", "bias_optimizer"] * (not learns)
    freeze(model, {"b", "c"})
    assert [edge.block_backprop for edge in model.edge] == [learns, False]


def test_a_tied_edge_takes_its_owners_attributes(op):
    for name, text in attributes(op):
        model = model_with(text, f'{op} {{ }} tied_to: "a:b"')
        owner, tied = model.edge
        assert schema.op_message(with_settings_of(owners_of(model.edge)["a:b"], tied)) == schema.op_message(owner)
        assert not list(ignored_settings(model)) and not list(
            ignored_settings(model_with(text, f'{text} tied_to: "a:b"'))
        )

        differing = model_with(f"{op} {{ }}", f'{text} tied_to: "a:b"')
        (sentence,) = ignored_settings(differing)
        assert sentence == f"edge 'b:c': {op}: {name} has no effect on a tied edge, which follows 'a:b'."
        assert definition_of(differing) == definition_of(model_with(f"{op} {{ }}", f'{op} {{ }} tied_to: "a:b"'))


def test_a_tie_needs_the_same_op(op):
    with pytest.raises(ConvnetError, match=f"it is FC, but is tied to an edge that is {op.upper()}; repeat that op"):
        owners_of(model_with(f"{op} {{ }}", 'tied_to: "a:b"').edge)
    model = model_with(f"{op} {{ }}", f'{op} {{ }} tied_to: "a:b"')
    model.edge.add(source="a", dest="b", edge_type="FC")
    assert schema.edge_kind(edges_by_name(model.edge)["a:b"]) == op.upper()


def test_an_op_and_its_attributes_are_part_of_the_definition(op):
    trained = definition_of(model_with(f"{op} {{ }}"))
    assert first_difference(model_with(f"{op} {{ }} block_backprop: true"), trained) is None
    assert first_difference(model_with(""), trained) == f"edge 'a:b': edge_type is FC, but was {op.upper()}"
    for other in set(schema.OP_FIELDS) - {op}:
        assert f"is {other.upper()}, but was {op.upper()}" in first_difference(model_with(f"{other} {{ }}"), trained)
    for name, text in attributes(op):
        assert first_difference(model_with(text), trained).startswith(f"edge 'a:b': {op}: {name} is ")


def test_a_subnet_keeps_its_ops_and_their_ties(op):
    _, text = next(attributes(op), ("", f"{op} {{ }}"))
    inner = model_with(text, f'{op} {{ }} tied_to: "a:b"')
    Path("inner.pbtxt").write_text(model_text(inner))
    model = read('name: "outer" seed: 1 subnet { name: "s" model_file: "inner.pbtxt" start_optimization_after: 5 }')
    owner, tied = model.edge
    assert tied.HasField(op) and tied.tied_to == "s_a:s_b"
    assert schema.op_message(owner) == schema.op_message(inner.edge[0])
    assert owner.weight_optimizer.start_optimization_after == 5 * has_trainable_weights(owner)
    assert not tied.HasField("weight_optimizer") and not list(ignored_settings(model))
