"""One module for each task of the studies. The runner imports it by the name in `Study.task`.

Each module defines `run_trial(config, **options)`, which trains one arm at one seed and returns its scores.
`options` are the trial's options that are not fields of `Config`. A module that reads `--data` also defines
`list_data_files(path)`, and receives the digest of those files as the option `digest`.

The module names, and the names and values of the options, are hashed into the trial file names. Renaming one
makes every stored trial of that task run again.
"""
