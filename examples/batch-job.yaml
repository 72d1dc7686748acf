# Answers a table of requests on four GPUs. docs/batches.md explains it.
#
# Set the image, the three URLs and the version. The Secret `models` holds the bucket's credentials.
apiVersion: batch/v1
kind: Job
metadata:
  name: recommend
spec:
  completionMode: Indexed
  # The number of shards. Keep it the same as in --shard below.
  completions: 4
  parallelism: 4
  # A pod that fails is started again, and goes on from its shard's last whole part.
  backoffLimitPerIndex: 3
  podFailurePolicy:
    rules:
      # An eviction or the loss of a spot node does not count as a failure.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: recommend
          image: recogem:0.2.0
          args:
            - recommend
            - --store=s3://models/feed
            - --version=v1
            - --input=s3://models/requests/
            - --output=s3://models/answers/
            - --shard=$(SHARD)/4
            # Trying again would not mend a bad row.
            - --allow-errors
            # For CPUs, say `cpu` here and remove the GPU below.
            - --device=cuda
          env:
            - name: SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          envFrom:
            - secretRef: {name: models}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The version is downloaded here.
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
