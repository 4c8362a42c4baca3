version: v2
lint:
  use:
    - STANDARD
  except:
    # The three operations have one kind of result, which the stream carries too.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
  ignore:
    # gRPC fixes these names.
    - grpc
breaking:
  use:
    - FILE
