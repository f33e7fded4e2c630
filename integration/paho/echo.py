"""Publishes numbers with QoS 2, ten at a time, and prints each as it comes back: echo.py VERSION -h HOST -p PORT."""

import sys

import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

version, host, port = int(sys.argv[1]), sys.argv[3], int(sys.argv[5])
AHEAD = 10
has_started = False


def on_connect(client, *_):
    if not has_started:
        client.subscribe("numbers", qos=2)


def on_subscribe(client, *_):
    global has_started
    has_started = True
    for number in range(AHEAD):
        client.publish("numbers", str(number), qos=2)


def on_message(client, _, message):
    print(message.payload.decode(), flush=True)
    client.publish("numbers", str(int(message.payload) + AHEAD), qos=2)


if version == mqtt.MQTTv5:
    properties = Properties(PacketTypes.CONNECT)
    properties.SessionExpiryInterval = 3600
    client = mqtt.Client("echo", protocol=version)
    client.connect_async(host, port, clean_start=False, properties=properties)
else:
    client = mqtt.Client("echo", protocol=version, clean_session=False)
    client.connect_async(host, port)
client.on_connect, client.on_subscribe, client.on_message = on_connect, on_subscribe, on_message
client.reconnect_delay_set(1, 1)
client.loop_forever(retry_first_connection=True)
