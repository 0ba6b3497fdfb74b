// Package hostport reads a host with optional ports, as operators type it.
package hostport

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var pattern = regexp.MustCompile(`^(?:\[([^\[\]]+)\]|([\w.-]+))((?::\d+)*)$`)

// Parse reads HOST followed by at most len(defaults) of :PORT. An IPv6 address needs brackets only before a port.
func Parse(text string, defaults ...uint16) (host string, ports []uint16, err error) {
	text, ports = strings.TrimSpace(text), slices.Clone(defaults)
	if _, err := netip.ParseAddr(text); err == nil {
		return text, ports, nil
	}
	match := pattern.FindStringSubmatch(text)
	if match == nil || strings.Count(match[3], ":") > len(ports) {
		return "", nil, fmt.Errorf("%q is not of the form HOST%s%s", text, strings.Repeat("[:PORT", len(ports)), strings.Repeat("]", len(ports)))
	}
	for i, field := range strings.Split(match[3], ":")[1:] {
		port, err := strconv.ParseUint(field, 10, 16)
		if err != nil || port == 0 {
			return "", nil, fmt.Errorf("%q has port %s, which is not from 1 to 65535", text, field)
		}
		ports[i] = uint16(port)
	}
	return match[1] + match[2], ports, nil
}
