# Stage 1, continued pretraining: Korean text with medical data five times over, packed, with the loss on every token.
# As it stands it runs offline on small samples:  streamdata preview configs/korean_medical_pretrain.yaml
#
# For the real data and tokenizer, add these (in Python: sd.from_config(path, ["a.b=value", ...])):
#   --set transforms.tokenize.tokenizer=google/gemma-3-4b-pt
#   --set sources.general.sources.namu_wiki.path=hf://datasets/heegyu/namuwiki-extracted
#   --set sources.general.sources.wikipedia.path=hf://datasets/wikimedia/wikipedia
#   --set sources.general.sources.wikipedia.config=20231101.ko
#   --set sources.general.sources.c4.path=hf://datasets/allenai/c4
#   --set sources.general.sources.c4.config=ko
#   --set 'sources.books.path=data/books/*.zip'
#   --set sources.articles.path=data/medical_articles.jsonl
#   --set sources.articles.transforms.filter.terms_file=data/medical_dictionary.json
#   --set sources.questions.path=hf://datasets/sean0042/KorMedMCQA
#   --set sources.questions.config=doctor
#   --set sources.dictionary.path=data/medical_dictionary.json
#   --set sources.symbols.path=data/symbol_dictionary.json
# The stream is one epoch. For a fixed number of steps:
#   --set training.num_steps=1000 --set training.global_batch_size=64
seed: 42

edition: 2
sources:
  general:
    sources:
      namu_wiki: {path: ../examples/data/korean_medical/namu_wiki.jsonl}
      wikipedia: {path: ../examples/data/korean_medical/wikipedia.jsonl}
      c4: {path: ../examples/data/korean_medical/c4.jsonl}
    transforms:
      - filter: {min_chars: 100, script: hangul, min_script_ratio: 0.1}
      - sample: 100000 # the samples are far fewer, and a warning says so
      - holdout: 0.05

  books: # a record is a paragraph, and all that hold text are used
    path: ../examples/data/korean_medical/books.zip
    members: "!*_INFO.json" # the corpus has one beside each *_TEXT.json
    records: paragraphs
    transforms:
      - format: "{{ (sentences or []) | join(' ', attribute='text') }}"
      - filter: {regex: '\S'}

  articles: # free text counts as medical if it names a term, and glosses some word in English
    path: ../examples/data/korean_medical/medical_articles.jsonl
    transforms:
      - filter:
          terms_file: ../examples/data/korean_medical/medical_dictionary.json
          translation_pair: [hangul, latin]
      - holdout: 0.05

  # The three curated sources are used whole: every record comes exactly five times.
  questions:
    path: ../examples/data/korean_medical/kormedmcqa.jsonl
    transforms:
      - format: |-
          {% set letter = {'1': 'A', '2': 'B', '3': 'C', '4': 'D', '5': 'E'}.get(answer | trim, answer | trim | upper) -%}
          {% set correct = {'A': A, 'B': B, 'C': C, 'D': D, 'E': E}[letter] -%}
          {{ question }}
          선택지: {{ [A, B, C, D, E] | select | join(', ') }}
          정답: {{ correct | regex_replace('(?<=[가-힣]) ?[(][A-Za-z][^()가-힣]*[)]$') }}

          {{ correct | with_particle('은/는') }} 의학적으로 중요한 개념이다.
      - multiply: 5

  dictionary:
    path: ../examples/data/korean_medical/medical_dictionary.json
    transforms:
      # A definition is "English. Korean" once cleaned, and English, a line break and Korean when raw.
      - format: &english
          column: english
          template: >-
            {{ (definition | trim | regex_groups('^(?:([^\n가-힣]+)(?:[.] |\n|$))?'))[0] | trim('. \r') }}
      - format: &korean
          column: korean
          template: >-
            {% set rest = (definition | trim)[english | length :].split() | join(' ') | trim('. ') -%}
            {% if not rest %}의학 용어이다.
            {%- elif rest.endswith('다') %}{{ rest }}.
            {%- else %}{{ rest | with_particle('을/를') }} 의미한다.{% endif %}
      - format: "{{ term }}{% if english %}({{ english }}){% endif %}{{ term | particle('은/는') }} {{ korean }}"
      - multiply: 5

  symbols:
    path: ../examples/data/korean_medical/symbol_dictionary.json
    transforms:
      - format: *english
      - format: *korean
      - format: "의학 기호 {{ term | with_particle('은/는') }} {{ korean }}{% if english %} 영어로는 {{ english }}이다.{% endif %}"
      - multiply: 5

transforms:
  - shuffle: {buffer: 10000}
  - tokenize: {tokenizer: ../examples/data/korean_medical/tokenizer, separator: <end_of_turn>}
  - pack: 2048
