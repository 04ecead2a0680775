"""paddleformers' generate() answers questions, sampling as chat programs do."""

import laps
import paddle
import smollm

TOPICS = [
    "rain",
    "a sourdough starter",
    "the tides",
    "a sorting algorithm",
    "bees",
    "glass",
    "a suspension bridge",
    "yeast",
    "radar",
]

model, tokenizer = smollm.load()
laps.start()
for number, topic in enumerate(TOPICS):
    paddle.seed(number)
    prompt = tokenizer.encode(
        smollm.TURN.format(f"Explain at length, for a curious child, what makes {topic} work.")
    ).ids
    tokens, _ = model.generate(
        paddle.to_tensor([prompt]), max_new_tokens=48, min_new_tokens=48, decode_strategy="sampling",
        temperature=0.7, top_k=0, top_p=0.9, repetition_penalty=1.1,
    )  # fmt: skip
    laps.lap(tokenizer.decode(tokens[0, :8].tolist()))
