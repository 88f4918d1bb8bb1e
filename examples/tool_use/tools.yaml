tools:
  - class_name: calculator
