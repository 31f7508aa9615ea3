global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: agcn
    authorization:
      credentials_file: /run/secrets/agcn_read_key
    static_configs:
      - targets: ["agcn:8000"]
