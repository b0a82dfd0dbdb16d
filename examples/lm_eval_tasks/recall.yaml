# A task that needs no download, and on which even a very small model scores well above guessing.
task: recall
custom_dataset: !function recall.questions
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: answer
generation_kwargs:
  until: [",", ".", "\n"]
  max_gen_toks: 2
  do_sample: false
filter_list:
  - name: first-word
    filter:
      - function: regex
        regex_pattern: "(\\w+)"
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
