# Pipeline-PSRO's population server. The lock server and the payoff tracker differ only in the folder
# and the pattern.
#
#   BUCKET=psro ROOT=population/leduc-1 CLOUD_PREFIX=leduc- ckpt-sync run -c manager.yaml -- python manager.py

syncs:
  - publish: ${MPRL_DEFAULT_SAVE_PATH}/${ROOT}/payoff_tables
    url: s3://${BUCKET}/${ROOT}/payoff_tables
    layout:
      name: psro-payoff-tables
      checkpoint: payoff_table_{step}_polices_*.dill
    write_once: payoff_table_*.dill
    # A full second copy, made inside the store after each commit.
    alias: latest.dill
    # Then the key of that copy is posted here. PSRO puts no slash after CLOUD_PREFIX.
    bulletin: s3://${BUCKET}/${CLOUD_PREFIX}bulletin
