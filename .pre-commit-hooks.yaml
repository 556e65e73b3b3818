- id: tensordict-check
  name: tensordict check
  description: Run the code marked @dry_run on tiny tensors, and report shape mistakes.
  entry: python -m tensordict check
  args: [.]
  # It imports the project's own code, so it runs in the project's own environment.
  language: system
  types: [python]
  # A change to one file can break a marked function in another.
  pass_filenames: false
