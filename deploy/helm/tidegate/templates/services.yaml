apiVersion: v1
kind: Service
metadata:
  {{- include "tidegate.metadata" (list . "") | nindent 2 }}
spec:
  selector: {{- include "tidegate.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 8081, targetPort: grpc, appProtocol: grpc }
    - { name: http, port: 8080, targetPort: http, appProtocol: http }
    - { name: syslog, port: 5140, targetPort: syslog, protocol: UDP }
    {{- if .Values.receipts }}
    - { name: receipts, port: 8082, targetPort: receipts, appProtocol: http }
    {{- end }}
---
# This headless Service is for an Envoy STRICT_DNS cluster, which balances each call and checks each instance.
apiVersion: v1
kind: Service
metadata:
  {{- include "tidegate.metadata" (list . "-instances") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "tidegate.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 8081, targetPort: grpc, appProtocol: grpc }
