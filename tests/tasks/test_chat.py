import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import leafsolve
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import InputError
from leafsolve.data.chat.encoding import encode_prompt
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing
from leafsolve.data.sequences.chat_template import ChatTemplate
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.sources import open_source
from leafsolve.model.model import Model
from leafsolve.model.predictions import write_predictions
from leafsolve.net.net import Net
from leafsolve.ops.reference_backend import ReferenceBackend
from leafsolve.tasks.chat import Chat, ChatOptions
from leafsolve.tasks.language import TokenInput
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.interop.hub.checkpoints import write_decoder

TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('unknown role') if m.role == 'robot' }}"
    "<s>{{ m.role }}: {{ m.content }}<e>{% endfor %}{{ '<s>assistant: ' if add_generation_prompt }}"
)
PAIRS = [(" 007", "1.50"), ('é, "x"\r\ny', "NA"), ("total", "null ")]


def create_preprocessing(source=TEMPLATE):
    """The tokens are the bytes, a space with Z, <s> and <e>. The tokenizer adds <s>, and trims its offsets."""
    vocabulary = {token: index for index, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠZ"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ġ", "Z")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<e>"])
    start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start])
    template = source and ChatTemplate(source=source)
    encoder = TextEncoder(tokenizer=tokenizer.to_str(), length=100, stop=258, chat_template=template)
    return Preprocessing(inputs=TokenInput(text=encoder))


def load_data(train, source=TEMPLATE, inherited=None, **options):
    inherited = inherited or InheritedPreprocessing(create_preprocessing(source))
    return Chat().load_data(ChatOptions(**{"train": train, "task": "chat", "val": 0} | options), 0, inherited)


def decode_samples(data, dataset=None):
    """Return the text and the learned text of each conversation."""
    dataset, tokenizer = dataset or data.train, data.preprocessing.inputs.text.loaded_tokenizer
    samples = [dataset.get_conversation(position) for position in range(len(dataset))]
    assert all((labels[:-1] == np.where(labels[:-1] < 0, -1, tokens[1:])).all() for tokens, labels in samples)
    return [
        tuple(tokenizer.decode(list(ids), False) for ids in ([*tokens, labels[-1]], labels[labels >= 0]))
        for tokens, labels in samples
    ]


def create_messages(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def write_lines(rows, name="chats.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" if row else "\n" for row in rows))
    return name


ROW_FORMATS = {
    "messages": lambda prompt, reply: {"messages": create_messages(prompt, reply)},
    "strings": lambda prompt, reply: {"Prompt": prompt, "Completion": reply},
    "lists": lambda *pair: {"prompt": create_messages(*pair)[:1], "completion": create_messages(*pair)[1:]},
    "parts": lambda *pair: {"messages": create_messages(*([{"type": "text", "text": text}] for text in pair))},
    "sharegpt": lambda prompt, reply: {
        "conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": reply}]
    },
    "alpaca": lambda prompt, reply: {"instruction": prompt, "input": "", "output": reply, "id": 3},
}


@pytest.mark.parametrize("row_format", ROW_FORMATS)
def test_every_container_gives_the_same_samples(row_format):
    rows = [ROW_FORMATS[row_format](*pair) for pair in PAIRS]
    frame = pd.DataFrame(rows)
    Path("a.jsonl.gz").write_bytes(gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")))
    Path("a.data").write_text(json.dumps(rows, indent=2))
    frame.to_parquet("a.parquet")
    frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv("a.csv", index=False)
    expected = [(f"<s>user: {prompt}<e><s>assistant: {reply}<e>", f"{reply}<e>") for prompt, reply in PAIRS]
    for train in (
        "a.jsonl.gz",
        "a.data",
        "a.parquet",
        "a.csv",
        rows,
        frame.to_dict("list"),
        pd.read_parquet("a.parquet"),
    ):
        assert decode_samples(load_data(train)) == expected, train


def test_labels_cover_the_tokens_that_overlap_a_reply(capsys):
    messages = [*create_messages("a<e><s>assistant: b", "Zoo"), *create_messages("c", " d"), *create_messages("e", "f")]
    messages[-1]["weight"] = 0
    data = load_data([messages])
    assert decode_samples(data)[0][1] == " Zoo<e> d<e>"
    assert "row 1: a message contains the text of a special token" in capsys.readouterr().err
    prompt = encode_prompt(data.preprocessing.inputs.text, messages[:3])
    assert prompt == data.train.get_conversation(0)[0][: len(prompt)].tolist()


@pytest.mark.parametrize("role", ["gpt", "chatgpt", "bing", "bard", "Model", "bot", "AI"])
def test_replies_are_learned_under_other_role_names(role):
    messages = [*create_messages("a", "b"), {"from": "human", "value": "c"}, {"from": role, "value": "d"}]
    assert decode_samples(load_data([messages]))[0][1] == "b<e>d<e>"


@pytest.mark.parametrize("call_count", [1, 2])
def test_sharegpt_function_calls_are_learned_as_tool_calls(call_count):
    call = {"name": "add", "arguments": {"x": 1}}
    turns = {"human": "a", "function_call": json.dumps([call] * 2 if call_count == 2 else call), "observation": "b"}
    rows = [{"conversations": [{"from": role, "value": text} for role, text in (turns | {"gpt": "c"}).items()]}]
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    reply = 'add{"x": 1}' * call_count + "<e>"
    expected = (f"<s>user: a<e><s>assistant: {reply}<s>tool: b<e><s>assistant: c<e>", f"{reply}c<e>")
    assert decode_samples(load_data(rows, TEMPLATE.replace("<e>", f"{calls}<e>"))) == [expected]
    with pytest.raises(InputError, match="tool_calls"):
        load_data(rows)


def test_init_suggests_the_chat_task_for_conversations_with_a_target_column():
    write_decoder(directory="base")
    path = write_lines([{"prompt": f"a {index}", "completion": "b", "label": index % 2} for index in range(20)])
    with pytest.raises(InputError, match="pass --task chat"):
        write_initial_config(Path("config.yaml"), Path(path), base_model="base")


def test_prompt_row_passes_its_variables_to_the_template():
    encoder = create_preprocessing("{{ tools[0].name }} {{ mode }}" + TEMPLATE).inputs.text
    row = {"prompt": "a", "Tools": [{"name": "add"}], "chat_template_kwargs": {"mode": "fast"}}
    text = encoder.loaded_tokenizer.decode(encode_prompt(encoder, row, system="S"), False)
    assert text == "add fast<s>system: S<e><s>user: a<e><s>assistant: "


@pytest.mark.parametrize("name", ["instruction", "prompt", "messages"])
def test_empty_prompt_column_is_named(name):
    with pytest.raises(InputError, match=f"row 1: '{name}' is empty"):
        load_data([{name: "", "response": "b"}])


def test_other_columns_are_applied_or_rejected():
    row = {"system": "S", "instruction": "a", "input": "b", "output": "c"}
    assert decode_samples(load_data([row])) == [("<s>system: S<e><s>user: a\n\nb<e><s>assistant: c<e>", "c<e>")]
    with pytest.raises(InputError, match="column 'history' would be ignored"):
        load_data([row | {"history": [["x", "y"]]}])
    assert len(load_data([row | {"history": [["x", "y"]]}], drop="history").train) == 1


def test_dropped_name_must_be_a_column_or_a_key_of_a_message():
    messages = [message | {"Mood": "calm"} for message in create_messages("a", "b")]
    rows = [{"messages": json.dumps(messages), "System Prompt": "S"}]
    val = [{"prompt": "c", "completion": "d", "weight": 2}]
    data = load_data(rows, val=write_lines(val), drop=["Mood", "System Prompt", "weight"])
    assert decode_samples(data) == [("<s>user: a<e><s>assistant: b<e>", "b<e>")]
    for name, expected in ("mod", "Mood"), ("system promt", "system_prompt"):
        with pytest.raises(InputError, match=f"no column or key of a message '{name}' .did you mean '{expected}'"):
            load_data(rows, drop=name)


@pytest.mark.parametrize("message", [{"role": "user"}, {"role": "user", "content": None}, {"from": "human"}])
def test_user_message_without_content_is_rejected(message):
    with pytest.raises(InputError, match="row 1: the content of message 1 is missing or null"):
        load_data([[message, {"role": "assistant", "content": "b"}]])


def test_all_invalid_lines_are_reported_at_once():
    valid, long = create_messages("a", "b"), create_messages("a" * 100, "b")
    conversations = [valid, long, None, valid[:1], [{"role": "robot", "content": "a"}, *valid], long, "[", [1]]
    with pytest.raises(InputError) as error:
        load_data(write_lines([messages and {"messages": messages} for messages in conversations]))
    lines = str(error.value).splitlines()
    assert [line.split(":")[1] for line in lines] == ["2", "4", "5", "7", "8"]
    assert "122 tokens, and the model's context length is 100" in lines[0]
    assert lines[0].endswith("(likewise 6)")
    assert "no reply" in lines[1]
    assert "unknown role" in lines[2]
    assert load_data([long], length=122).train.token_counts.tolist() == [121]
    with pytest.raises(InputError, match=r"data\.length is 121"):
        load_data([long], length=121)


def test_model_without_a_template_learns_completions_or_takes_one():
    data = load_data([{"prompt": "a:", "completion": " b"}], source=None)
    assert decode_samples(data) == [("<s>a: b<e>", " b<e>")]
    assert encode_prompt(data.preprocessing.inputs.text, create_messages("a:", "")[:1]) == [257, 64, 25]
    with pytest.raises(InputError, match=r"no chat template.*data\.chat_template"):
        load_data([create_messages("a", "b")], source=None)
    Path("other.json").write_text(json.dumps({"chat_template": TEMPLATE.replace("<e>", "{{ eos_token }}.")}))
    data = load_data([create_messages("a", "b")], source=None, chat_template="other.json")
    assert decode_samples(data)[0][1] == "b<e>."
    assert data.preprocessing.inputs.text.stop_ids == [258]
    Path("other.jinja").write_text(TEMPLATE.replace("<e>", "<s>"))
    data = load_data([create_messages("a", "b")], chat_template="other.jinja")
    assert data.preprocessing.inputs.text.stop_ids == [258, 257]


def test_resumed_run_keeps_its_date():
    rows = [create_messages("a", "b")]
    saved = load_data(rows, "{{ strftime_now('%Y') }}" + TEMPLATE).preprocessing.to_config()
    assert saved["inputs"]["text"]["chat_template"]["date"]
    saved["inputs"]["text"]["chat_template"]["date"] = "1999-01-01"
    for is_resumed in (True, False):
        inherited = InheritedPreprocessing(Preprocessing.from_config(saved), is_resumed=is_resumed)
        assert decode_samples(load_data(rows, inherited=inherited))[0][0].startswith("1999") == is_resumed


@pytest.mark.parametrize(("options", "length"), [({}, 3), ({"group": "meta.author"}, 1)])
def test_duplicates_and_groups_stay_on_one_side(options, length):
    rows = [{"prompt": f"{i % 40:03}"[::-1], "completion": str(i), "meta": {"author": i % 10}} for i in range(120)]
    data = load_data(rows, val=0.25, **options)
    train, val = ({text[9 : 9 + length] for text, _ in decode_samples(data, part)} for part in (data.train, data.val))
    assert len(data.train) + len(data.val) == 120
    assert val
    assert train.isdisjoint(val)


def test_validation_file_omits_conversations_that_the_weights_were_trained_on():
    rows = [{"messages": create_messages(*pair)} for pair in PAIRS]
    previous = load_data(rows[:1]).preprocessing
    records = [record.model_copy(update={"is_inherited": True}) for record in previous.records]
    data = load_data(rows[1:2], val=write_lines(rows[::2]), inherited=InheritedPreprocessing(previous, records=records))
    assert [reply for _, reply in decode_samples(data, data.val)] == ["null <e>"]


def test_evaluation_reads_as_training_did():
    rows = [{"prompt": "a", "completion": "b", "weight": 2}]
    data = load_data(rows, drop="weight")
    preprocessing = Preprocessing.from_config(data.preprocessing.to_config())
    assert preprocessing.load_dataset(open_source(rows), True).compute_digest() == data.train.compute_digest()
    with pytest.raises(InputError, match="'weight' would be ignored"):
        preprocessing.with_overrides({"drop": []}).load_dataset(open_source(rows), True)
    with pytest.raises(InputError, match=r"'wieght' .did you mean 'weight'"):
        preprocessing.with_overrides({"drop": ["weight", "wieght"]}).load_dataset(open_source(rows), True)
    assert len(preprocessing.load_dataset(open_source([{"prompt": "a", "completion": "b"}]), True)) == 1


def test_untuned_model_has_the_metrics_and_replies_of_a_new_run(monkeypatch):
    monkeypatch.setattr("leafsolve.model.model.open_backend", lambda *args: ReferenceBackend())
    write_decoder(max_position_embeddings=23)
    path = write_lines([{"prompt": "a", "completion": "b c"}, {"prompt": "dd", "completion": "e"}])
    net = [{"type": "Pretrained", "model": "model"}, {"type": "SoftmaxCrossEntropy"}]
    data = {"train": path, "task": "chat", "val": 0, "batch_size": 1}
    job = Job({"data": data, "net": net, "solver": "SGD", "train": {"max_iter": 1}})
    expected = Model(Net.from_graph(job.graph, ReferenceBackend()), job.data.preprocessing, job.task)
    actual = leafsolve.load(leafsolve.import_hub("model", "imported"), overrides=["data.task=chat"])
    assert actual.evaluate(path) == pytest.approx(expected.evaluate(path))
    write_predictions(actual, path, Path("actual.csv"))
    write_predictions(expected, path, Path("expected.csv"))
    assert Path("actual.csv").read_bytes() == Path("expected.csv").read_bytes()


def test_conversations_are_not_read_as_running_text():
    source = open_source(write_lines([{"prompt": "a", "completion": "b"}]))
    with pytest.raises(InputError, match=r"--set data\.task=chat"):
        create_preprocessing().load_dataset(source, False)


def test_init_infers_the_task_and_writes_a_valid_config():
    write_decoder(max_position_embeddings=64)
    path = Path(write_lines([{"prompt": str(index), "completion": "b"} for index in range(30)]))
    with pytest.raises(InputError, match="name one with --from"):
        write_initial_config(Path("config.yaml"), path)
    with pytest.raises(InputError, match="--set dtype=int4"):
        write_initial_config(Path("config.yaml"), path, ["dtype=int4"], base_model="model")
    assert "30 conversations" in write_initial_config(Path("config.yaml"), path, ["dtype=int8"], base_model="model")
    layer = yaml.safe_load(Path("config.yaml").read_text())["net"][0]
    assert (layer["lora"], layer["dtype"]) == ({"rank": 16, "alpha": 32}, "int8")
    job = Job("config.yaml")
    assert (job.task.name, len(job.data.train), len(job.data.val)) == ("chat", 27, 3)
    assert job.graph.losses[0].layer.ignore_label == -1


def test_predict_replies_to_each_row():
    write_decoder(max_position_embeddings=23)
    rows = [{"id": 7, "prompt": "a", "completion": "b"}, {"id": 8, "prompt": "c"}]
    net = [{"type": "Pretrained", "model": "model"}, {"type": "SoftmaxCrossEntropy"}]
    data = {"train": rows[:1], "task": "chat", "val": 0, "batch_size": 1}
    job = Job({"data": data, "net": net, "solver": "SGD", "train": {"max_iter": 1}})
    model = Model(Net.from_graph(job.graph, ReferenceBackend()), job.data.preprocessing, job.task)
    assert write_predictions(model, write_lines(rows), Path("replies.csv")) == 2
    replies = [model.generate(prompt, temperature=0) for prompt in "ac"]
    lines = [f"{escape_csv_field(reply)},{row['id']}\n" for reply, row in zip(replies, rows, strict=True)]
    assert Path("replies.csv").read_bytes().decode() == "".join(["prediction,id\n", *lines])
    assert replies[0] != replies[1]
    assert [model.generate(row, temperature=0) for row in rows] == replies
