# The dependencies of ortship[export,cpu,tensorrt-rtx,s3,ja], without ortship itself: MLflow reuses an environment for
# every project with this same file, and it must never run another clone's code.
name: ortship
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - boto3>=1.35
      - chardet>=7.7,<8
      - click>=8.2
      - cryptography>=43
      - filelock>=3.16
      - fugashi>=1.3
      - huggingface-hub>=1
      - ipadic>=1.0
      - jinja2>=3.1
      - mlflow-skinny>=3.18,<3.20
      - mlflow>=3.18,<3.20
      - numpy>=1.26
      - onnx-ir>=1.2
      - onnx>=1.20
      - onnxruntime>=1.30,<2
      - onnxscript>=0.7
      - av>=16
      - openpyxl>=3.1
      - pandas>=2.2
      - pillow>=11
      - rapidfuzz>=3.9
      - platformdirs>=4
      - protobuf>=5
      - pyarrow>=15
      - pydantic>=2.9,<3
      - rich>=13.9
      - safetensors>=0.5
      - scipy>=1.13
      - sentencepiece>=0.2
      - tensorrt-rtx>=1.7,<2; sys_platform != 'darwin'
      - tokenizers>=0.22,<0.24
      - threadpoolctl>=3.5
      - torch==2.13.0
      - transformers>=5.0,<6
      - unidic-lite>=1.0.8
