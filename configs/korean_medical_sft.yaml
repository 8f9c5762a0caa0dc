# Stage 2, fine-tuning: one conversation a row in Gemma's format, with the loss on the answers only.
# As it stands it runs offline on small samples:  streamdata preview configs/korean_medical_sft.yaml
#
# For the real data and tokenizer, add these (in Python: sd.from_config(path, ["a.b=value", ...])):
#   --set transforms.chat.tokenizer=google/gemma-3-4b-it
#   --set sources.questions.path=hf://datasets/sean0042/KorMedMCQA
#   --set sources.questions.config=doctor
#   --set sources.dictionary.path=data/medical_dictionary.json
#   --set sources.symbols.path=data/symbol_dictionary.json
# The stream is one epoch. For three:
#   --set training.epochs=3 --set training.global_batch_size=64
seed: 42

edition: 2
sources:
  questions:
    path: ../examples/data/korean_medical/kormedmcqa.jsonl
    transforms:
      # By the question, so that its two wordings cannot land on different sides.
      - holdout: {fraction: 0.05, column: question}
      - format:
          column: letter # `answer` is a number from 1, or a letter
          template: >-
            {{ {'1': 'A', '2': 'B', '3': 'C', '4': 'D', '5': 'E'}.get(answer | trim, answer | trim | upper) }}
      - format:
          column: correct
          template: "{{ {'A': A, 'B': B, 'C': C, 'D': D, 'E': E}[letter] }}"
      - format:
          column: problem
          template: |-
            {{ question }}
            {%- for name, choice in {'A': A, 'B': B, 'C': C, 'D': D, 'E': E}.items() if choice %}
            {{ name }}) {{ choice }}
            {%- endfor %}
      # The reasoning is a fixed frame around the right choice. It quotes a record's `cot` (its rationale), if any.
      - format:
          one_of:
            - weight: 95
              messages:
                - role: user
                  content: "Reasoning 후 정답 알파벳 하나만 답하세요.\n\n{{ problem }}\n\n"
                - role: assistant
                  content: |-
                    <reasoning>
                    각 선택지를 분석하면:
                    {{ letter }}) {{ correct }}{% if cot | default('') %} - {{ cot }}{% endif %} ✓
                    </reasoning>{{ letter }}
            - weight: 5
              messages:
                - role: user
                  content: |-
                    Reasoning 후 정답 알파벳 하나만 답하세요.

                    ```format
                    첫째: 문제의 핵심 파악 (3-5 문장)
                    둘째: 관련 의학 지식 설명 (3-5 문장)
                    셋째: 각 선택지 분석 (3-5 문장)
                    넷째: A) ~%, B) ~%, C) ~%, D) ~%, E) ~% 형식으로 확률 제시
                    ```

                    {{ problem }}{{ '\n\n' }}
                - role: assistant
                  content: |-
                    <reasoning>
                    첫째: 문제가 묻는 것은 다음과 같습니다. {{ question }}
                    둘째: {{ cot | default('', true) or '핵심 개념은 ' ~ correct ~ '입니다.' }}
                    셋째: 선택지 가운데 {{ letter }}) {{ correct | with_particle('이/가') }} 조건에 맞습니다.
                    넷째: {% for name in 'ABCDE' %}{{ name }}) {{ 80 if name == letter else 5 }}%{{ ', ' if not loop.last else '' }}{% endfor %}
                    </reasoning>{{ letter }}

  dictionary:
    path: ../examples/data/korean_medical/medical_dictionary.json
    transforms: &definitions
      - holdout: {fraction: 0.05, column: term}
      - format:
          messages:
            - role: user
              content: "Meaning of word {{ term }}:"
            - role: assistant # a raw definition has a line break where a cleaned one has a full stop
              content: >-
                {{ definition | trim | regex_replace('[. \r]*\n[ \r\n]*', '. ') }}

  symbols:
    path: ../examples/data/korean_medical/symbol_dictionary.json
    transforms: *definitions

transforms:
  - shuffle: {buffer: 10000}
  # The built-in Gemma format keeps the blank line that ends a question; Gemma's own template would trim it.
  - chat: {tokenizer: ../examples/data/korean_medical/tokenizer, template: gemma}
  - pad: 1024
