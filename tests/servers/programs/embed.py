"""Loads a sentence model with `transformers` or `onnxruntime`, and prints the nearer sentence."""

import sys

import numpy

library, folder = sys.argv[1:3]
sentences = ["A cat sits on the mat.", "Interest rates rose again.", "A kitten lies on the rug."]

if library == "transformers":
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    states = [model(**tokenizer(text, return_tensors="pt"))[0].detach().numpy() for text in sentences]
else:
    import onnxruntime
    import tokenizers

    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    states = []
    for text in sentences:
        ids = numpy.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        states.append(session.run(None, inputs)[0])

cat, *others = (vector / numpy.linalg.norm(vector) for vector in (state[0].mean(0) for state in states))
print(sentences[1 + int(numpy.argmax([cat @ other for other in others]))])
