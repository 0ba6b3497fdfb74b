package hostport

import (
	"fmt"
	"testing"
)

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]string{
		"node-1": "node-1[1 2]", " a.example.:70 ": "a.example.[70 2]", "192.0.2.1:70:71": "192.0.2.1[70 71]",
		"2001:db8::1": "2001:db8::1[1 2]", "[2001:db8::1]": "2001:db8::1[1 2]", "[::1]:70": "::1[70 2]",
		"": "", "a:": "", "a:0": "", "a:70000": "", "a:1:2:3": "", "tcp://a": "", "[::1": "", "a b": "",
	} {
		host, ports, err := Parse(text, 1, 2)
		if (err != nil) != (want == "") || err == nil && fmt.Sprint(host, ports) != want {
			t.Errorf("%q gave %s %v, %v", text, host, ports, err)
		}
	}
}
