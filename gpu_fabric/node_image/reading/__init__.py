"""Readers that turn each form of user data into facts about the boot.

They read cloud-config's files, commands and packages, scripts in any MIME part, a NodeConfig's kubelet, Ignition's
files and units, Talos documents, and Bottlerocket's boot settings. A key that goes against the pool is refused. A file
that the system always applies is refused only if it can never work. A command, or a file that something else may
override, is only warned of. So is what cannot be judged: templates, includes, fetched files, other languages,
bootstrap containers, and anything past 1 MiB unpacked, 2,000 settings or scripts nested 8 deep.
"""
