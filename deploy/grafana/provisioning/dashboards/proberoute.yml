apiVersion: 1
providers:
  - name: proberoute
    type: file
    options: {path: /etc/grafana/dashboards}
