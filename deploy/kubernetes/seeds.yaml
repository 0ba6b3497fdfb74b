apiVersion: v1
kind: Service
metadata:
  name: p2pd-seeds
spec:
  clusterIP: None
  # Daemons must find each other before any is ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: p2pd
  ports:
    - {name: gossip, port: 7461}
