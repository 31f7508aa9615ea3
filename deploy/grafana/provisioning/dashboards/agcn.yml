apiVersion: 1
providers:
  - name: agcn
    folder: agcn-serve
    type: file
    options: {path: /etc/grafana/dashboards}
