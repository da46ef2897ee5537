#!/bin/sh
# Install or upgrade dronewatch as a service on Debian 12 or later. Run it as root, from a checkout.
# Run it again after adding or removing an adapter in node.toml: the service has only the permissions that they need.
set -eu
cd "$(dirname "$0")/.."
umask 022

# Succeed if the configuration has a source that starts with the regular expression $1.
has_source() {
  grep -Eqs "^[^#]*source[\"']?[[:space:]]*=[[:space:]]*[\"']$1" /etc/dronewatch/node.toml
}

# Install the file $2 of systemd/adapters in the directory $3 if `has_source $1` succeeds, and otherwise remove it.
update_permission() {
  if has_source "$1"; then
    install -D -m 644 "systemd/adapters/$2" "$3/$2"
  else
    rm -f "$3/$2"
  fi
}

# Without --no-install-recommends, SoapySDR installs drivers that scan the network.
apt-get update -qq
apt-get install -y -qq --no-install-recommends python3-venv python3-soapysdr libportaudio2 systemd udev kmod procps \
  soapysdr-module-hackrf soapysdr-module-airspy iw

# SoapySDR's bindings are available only from apt, so the virtual environment must include the system's packages.
/usr/bin/python3 -m venv --system-site-packages /opt/dronewatch
requirement=.
if has_source hci:; then
  requirement='.[bluetooth]'
fi
/opt/dronewatch/bin/pip install --quiet "$requirement"
ln -sf /opt/dronewatch/bin/dronewatch /usr/local/bin/dronewatch

# Cache files are named by a digest of their source, so those of the previous version would only accumulate.
if [ -d /var/cache/dronewatch ]; then
  find /var/cache/dronewatch/ -type f -name '*.nb[ic]' -delete
fi

install -D -m 644 systemd/dronewatch.service /etc/systemd/system/dronewatch.service
install -D -m 644 systemd/dronewatch.sysusers /etc/sysusers.d/dronewatch.conf
install -D -m 644 systemd/60-dronewatch.rules /etc/udev/rules.d/60-dronewatch.rules
install -D -m 644 systemd/dronewatch.modprobe /etc/modprobe.d/dronewatch.conf
systemd-sysusers
install -d -m 750 -o dronewatch -g dronewatch /var/lib/dronewatch
install -d -m 750 -g dronewatch /etc/dronewatch
if [ ! -e /etc/dronewatch/node.toml ]; then
  install -m 640 -g dronewatch config/rtl-sdr.toml /etc/dronewatch/node.toml
  sed -i 's|~/.local/state/|/var/lib/|' /etc/dronewatch/node.toml
fi

drop_in_directory=/etc/systemd/system/dronewatch.service.d
update_permission wifi: dronewatch-wifi.conf "$drop_in_directory"
update_permission 'hci:[0-9]' dronewatch-bluetooth.conf "$drop_in_directory"
update_permission hci:serial: dronewatch-serial.conf "$drop_in_directory"
update_permission hci:usb: 61-dronewatch-bluetooth.rules /etc/udev/rules.d

# The blacklist only prevents loading. rtl2832_sdr holds a reference to the DVB driver, so it is unloaded first.
for module in rtl2832_sdr dvb_usb_rtl28xxu; do
  if [ -d "/sys/module/$module" ]; then
    modprobe -r "$module" || echo "The kernel module $module is in use; reboot before using an RTL-SDR." >&2
  fi
done

if [ -d /run/systemd/system ]; then
  udevadm control --reload
  udevadm trigger --subsystem-match=usb
  systemctl daemon-reload
  systemctl try-restart dronewatch
fi
echo "Installed. Edit /etc/dronewatch/node.toml, run this script again if you add an adapter, and then:"
if has_source '(hci|wifi):'; then
  echo "  sudo setpriv --reuid dronewatch --regid dronewatch --init-groups --reset-env \\"
  echo "    --inh-caps +net_admin,+net_raw --ambient-caps +net_admin,+net_raw \\"
  echo "    dronewatch doctor --config /etc/dronewatch/node.toml"
else
  echo "  sudo -u dronewatch dronewatch doctor --config /etc/dronewatch/node.toml"
fi
echo "  sudo systemctl enable --now dronewatch"
