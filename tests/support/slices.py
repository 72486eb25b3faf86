"""The parts of an EndpointSlice."""

HTTP = [{"port": 80}]


def pod(name, address="10.1.0.1", **conditions):
    target = {"kind": "Pod", "name": name}
    return {"addresses": [address], "targetRef": target, "conditions": conditions}


def put(cluster, service, suffix, endpoints, ports=HTTP, family="IPv4", namespace="default"):
    fields = {"endpoints": endpoints, "ports": ports, "addressType": family}
    cluster.put_slice(service, f"{service}-{suffix}", namespace, **fields)
