# flowgraph run examples/brief.yaml --task-file examples/data/gettysburg.txt
#
# No model is named, so the embedded one answers. `--model` picks another.
# Small models follow an instruction best when it comes last, which is why these agents have a `prompt`.
flow: researcher -> writer, reviewer -> editor
agents:
  researcher:
    prompt: "{task}\n\nList the three main points of the text above, one short line each."
    max_tokens: 160
  writer:
    prompt: "Notes:\n{researcher}\n\nWrite a summary of these notes in two sentences."
    max_tokens: 160
  reviewer:
    prompt: "{task}\n\nNotes:\n{researcher}\n\nIn one sentence, name an important point of the text that the notes miss."
    max_tokens: 120
  editor:
    prompt: "Summary: {writer}\n\nAlso: {reviewer}\n\nMerge these into one clear paragraph of three sentences."
    max_tokens: 200
