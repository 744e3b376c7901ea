version: "2"

linters:
  default: none
  enable:
    - bodyclose
    - containedctx
    - copyloopvar
    - depguard
    - durationcheck
    - errcheck
    - errorlint
    - exhaustive
    - gocritic
    - gocyclo
    - gosec
    - govet
    - ineffassign
    - intrange
    - misspell
    - modernize
    - nilnil
    - noctx
    - nolintlint
    - revive
    - rowserrcheck
    - sqlclosecheck
    - staticcheck
    - unconvert
    - unparam
    - unused
    - usetesting

  settings:
    errcheck:
      exclude-functions:
        # Buffered and tabulated output reports its error when it is flushed.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    exhaustive:
      default-signifies-exhaustive: true
    gocyclo:
      min-complexity: 22
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      checks: [all, -ST1005] # An error may start with the name of a field.
    usetesting:
      context-background: false # Some work must outlive the test's own context.
    depguard:
      rules:
        rabbitmq-client:
          files: ["!**/brokers/rabbitmq/**", "!**/internal/rabbittest/**", "!**/bench/**"]
          deny:
            - { pkg: github.com/michaelklishin/rabbit-hole, desc: only its adapter imports a broker's client }
            - { pkg: github.com/rabbitmq/amqp091-go, desc: only its adapter imports a broker's client }
            - { pkg: github.com/ThreeDotsLabs/watermill-amqp, desc: only its adapter imports a broker's client }
        kafka-client:
          files: ["!**/brokers/kafka/**", "!**/internal/kafkatest/**", "!**/bench/**", "!**/interop/**"]
          deny:
            - { pkg: github.com/twmb/franz-go, desc: only its adapter imports a broker's client }
        nats-client:
          files: ["!**/brokers/nats/**", "!**/internal/natstest/**", "!**/bench/**"]
          deny:
            - { pkg: github.com/nats-io, desc: only its adapter imports a broker's client }
        redis-client:
          files: ["!**/brokers/redis/**", "!**/internal/redistest/**", "!**/bench/**"]
          deny:
            - { pkg: github.com/redis/go-redis, desc: only its adapter imports a broker's client }
        postgres-client:
          files: ["!**/brokers/postgres/**", "!**/internal/postgrestest/**", "!**/bench/**"]
          deny:
            - { pkg: github.com/jackc/pgx, desc: only its adapter imports a broker's client }
        sqlite-client:
          files: ["!**/brokers/sqlite/**"]
          deny:
            - { pkg: modernc.org/sqlite, desc: only its adapter imports a broker's client }
        deadletter-is-the-bottom:
          files: ["**/deadletter/**", "!$test"]
          deny:
            - { pkg: github.com/tailrace-go/tailrace/brokers, desc: imports point down the layers }
        below-middleware:
          files: ["**/deadletter/**", "**/brokers/**", "**/internal/intake/**", "**/internal/sqlqueue/**", "!**/brokertest/**", "!$test"]
          deny:
            - { pkg: github.com/tailrace-go/tailrace/middleware, desc: imports point down the layers }
        below-router:
          files: ["**/deadletter/**", "**/brokers/**", "**/middleware/**", "!**/brokertest/**", "!$test"]
          deny:
            - { pkg: github.com/tailrace-go/tailrace/router, desc: imports point down the layers }
        below-triage:
          files: ["**/deadletter/**", "**/brokers/**", "**/middleware/**", "**/router/**", "!**/brokertest/**", "!$test"]
          deny:
            - { pkg: github.com/tailrace-go/tailrace/triage, desc: imports point down the layers }

  exclusions:
    presets: [std-error-handling] # an unchecked deferred Close
    rules:
      - path: (_test\.go|internal/rig/|internal/[a-z]+test/|brokertest/|bench/)
        linters: [gosec]
        text: (G101|G204|G304|G702|G703|G704) # Tests hold made-up passwords, and use their own files, programs and servers.

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/tailrace-go/tailrace]
