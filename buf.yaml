version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The service's published name is fuseline.v1.Fuseline.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
