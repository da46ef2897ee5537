"""The retained MQTT state of a node, and the discovery message that makes it a device in Home Assistant."""

import json

from dronewatch.outputs.formatting import create_slug
from dronewatch.outputs.sinks.base import NodeState

STATUS_TOPIC = "homeassistant/status"
_DEVICE_CLASSES = {"aircraft": "safety", "controller": "safety", "sound": "sound", "health": "problem"}
# The attributes of the `aircraft` entity. With `latitude` and `longitude`, a map card shows it.
_IDENTITY_FIELDS = {
    "serial", "registration", "manufacturer", "model", "network_name", "operator_id", "status", "airborne", "latitude",
    "longitude", "height_m", "operator_latitude", "operator_longitude", "home_latitude", "home_longitude",
}  # fmt: skip


def encode_state(state: NodeState) -> str:
    alerts = sorted(state.alerts, key=lambda alert: (alert.level == "confirmed", alert.confidence))
    # An intruder's identity takes precedence over a known aircraft's.
    identities = [alert.identity for alert in sorted(alerts, key=lambda alert: not alert.known) if alert.identity]
    return json.dumps(
        {
            "aircraft": any(alert.kind == "aircraft" for alert in alerts),
            "controller": any(alert.kind == "controller" for alert in alerts),
            "sound": any("acoustic" in alert.sensors for alert in alerts),
            "health": state.is_degraded,
            "label": alerts[-1].label if alerts else "none",
            "level": alerts[-1].level if alerts else "none",
            "identity": identities[-1].model_dump(include=_IDENTITY_FIELDS, exclude_none=True) if identities else {},
        }
    )


def encode_discovery(node_name: str, base_topic: str) -> tuple[str, str]:
    """Return the topic and payload of a device discovery message, which needs Home Assistant 2024.11."""
    device_id = f"dronewatch_{create_slug(node_name)}"
    components = {
        key: {
            "p": "binary_sensor",
            "device_class": device_class,
            "value_template": f"{{{{ 'ON' if value_json.{key} else 'OFF' }}}}",
        }
        for key, device_class in _DEVICE_CLASSES.items()
    } | {key: {"p": "sensor", "value_template": f"{{{{ value_json.{key} }}}}"} for key in ("label", "level")}
    state_topic = f"{base_topic}/state"
    components["aircraft"] |= {
        "json_attributes_topic": state_topic,
        "json_attributes_template": "{{ value_json.identity | tojson }}",
    }
    payload = {
        "dev": {"ids": [device_id], "name": node_name, "mdl": "dronewatch"},
        "o": {"name": "dronewatch"},
        "state_topic": state_topic,
        "availability_topic": f"{base_topic}/availability",
        "cmps": {
            key: component | {"name": key.title(), "unique_id": f"{device_id}_{key}"}
            for key, component in components.items()
        },
    }
    return f"homeassistant/device/{device_id}/config", json.dumps(payload)
