# Every field of the spec and of the status in release 0.2. Digests are cut short.
apiVersion: serving.recogem.dev/v1alpha1
kind: GRDeployment
metadata:
  name: everything
spec:
  replicas: 8
  device: cuda
  image: example.com/recogem:0.2.0
  artifact:
    store: s3://models/feed
    channel: prod
    credentialsSecret: models
    publicKey: "-----BEGIN PUBLIC KEY-----"
  rollout:
    maxUnavailable: 1
    stageTimeoutSeconds: 120
    holdMillis: 500
    shadow: {minOverlapPercent: 40, requests: 32}
    canary:
      - {percent: 5, seconds: 300}
      - percent: 50
        analysis: {query: click_ratio, min: 0.5, max: 1.5, intervalSeconds: 30, count: 4, failureLimit: 1}
    rollback: {windowSeconds: 60, minRequests: 10, maxErrorPercent: 1, maxP99Millis: 80, maxCrashes: 3}
  pod:
    labels: {team: feed}
    annotations: {owner: feed}
    serviceAccountName: model-reader
    imagePullSecrets: [{name: registry}]
    nodeSelector: {pool: gpus}
    tolerations: [{key: spot, operator: Exists}]
    affinity: {nodeAffinity: {}}
    topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]
    priorityClassName: serving
    runtimeClassName: nvidia
    volume: {size: 20Gi, claim: {storageClassName: fast, fsGroup: 1000}}
    server:
      resources: {requests: {cpu: 4}}
      env: [{name: RUST_LOG, value: warn}]
      args: [--token-file=/tokens/all]
      volumes: [{mountPath: /tokens, secret: tokens}]
    sidecar:
      volumes: [{mountPath: /models, claim: models}, {mountPath: /trust, configMap: trust}]
  service:
    type: LoadBalancer
    annotations: {example.com/internal: 'true'}
status:
  observedGeneration: 3
  conditions:
    - {type: Held, status: 'True', reason: Paused, message: paused, observedGeneration: 3, lastTransitionTime: '2027-01-04T12:00:00Z'}
  version: w3
  digest: 'sha256:w3'
  catalog: c1
  epoch: 40
  replicas: 8
  readyReplicas: 7
  selector: app=everything
  lookup:
    request: 7 c2
    version: {version: {name: c2, digest: 'sha256:c2', weights: 'sha256:w', catalog: 'sha256:c', policy: 'sha256:p', contract: 'sha256:k'}, time: 32, available: 98}
    error: the store does not answer
  rollout:
    leader: operator-1
    term: 2
    revision: 17
    epoch: 41
    route:
      stable: &w3 {name: w3, digest: 'sha256:w3', weights: 'sha256:w', catalog: 'sha256:c', policy: 'sha256:p', contract: 'sha256:k'}
      canary: {version: {name: w4, digest: 'sha256:w4', weights: 'sha256:w', catalog: 'sha256:c', policy: 'sha256:p', contract: 'sha256:k'}, percent: 50, since: 30}
      catalog: &c1 {version: {name: c1, digest: 'sha256:c1', weights: 'sha256:w', catalog: 'sha256:c', policy: 'sha256:p', contract: 'sha256:k'}, time: 31, available: 99}
    switching: 41
    members: [a, b]
    fenced: [c]
    proposal:
      route: {stable: *w3, catalog: *c1}
      cause: Rollback
      revision: 16
      since: 42
      scouting: {pod: a, silentSince: 43, secondTry: true}
      loaded: {id: 'sha256:w3+sha256:c1', at: 44}
    refresh: {route: {stable: *w3}, cause: CatalogUndo, revision: 17, since: 45}
    catalogs: [*c1]
    catalogSince: 33
    previous: {name: w2, digest: 'sha256:w2', weights: 'sha256:w', catalog: 'sha256:c', policy: 'sha256:p', contract: 'sha256:k'}
    previousId: 'sha256:w2+sha256:c1'
    earlier: [&w1 {name: w1, digest: 'sha256:w1', weights: 'sha256:w', catalog: 'sha256:c', policy: 'sha256:p', contract: 'sha256:k'}]
    window: {epoch: 40, since: 30, evictions: 1}
    analysis: {passed: 2, failed: 1, inconclusive: 1, at: 39, last: '0.75'}
    paused: true
    catalogsPaused: true
    bars:
      - {version: *w1, part: Version, ground: Rejected, reason: it crashed, crash: {pod: a, since: 9, cause: OOMKilled}}
      - {version: *w1, part: Weights, ground: ShadowFailed, reason: why}
      - {version: *w1, part: Catalog, ground: RolledBack, reason: why}
      - {version: *w1, part: Policy, ground: Rejected, reason: why}
      - {version: *w1, part: Model, ground: Undone, reason: why}
      - {version: *w1, part: Model, ground: AnalysisFailed, reason: why}
      - {version: *w1, part: Contract, ground: Rejected, reason: why}
      - {version: *w1, part: Pairing, ground: Rejected, reason: why}
    command: pause-all 16
    refusal: there is no earlier model
    history:
      - {epoch: 1, at: 1, cause: First, version: w1, digest: 'sha256:w1', percent: 100}
      - {epoch: 2, at: 2, cause: NewModel, version: w1, digest: 'sha256:w1', percent: 100}
      - {epoch: 3, at: 3, cause: Promotion, version: w1, digest: 'sha256:w1', percent: 100}
      - {epoch: 4, at: 4, cause: Revert, version: w1, digest: 'sha256:w1', percent: 100}
      - {epoch: 5, at: 5, cause: Undo, version: w1, digest: 'sha256:w1', percent: 100}
      - {epoch: 6, at: 6, cause: Recovery, version: w1, digest: 'sha256:w1', percent: 100}
      - {epoch: 41, at: 41, cause: NewCatalog, version: w4, digest: 'sha256:w4', percent: 50, catalog: c1, available: 99, withdrawn: 1}
