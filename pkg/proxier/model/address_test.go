package model

import "testing"

func TestSpellings(t *testing.T) {
	for text, want := range map[string]string{
		"012.0.1.2": "12.0.1.2", "::ffff:1.2.3.4": "1.2.3.4", "::ffff:01.2.3.4": "1.2.3.4", "FD00:0::1": "fd00::1",
		"": "", "fe80::1%eth0": "", "1.2.3": "", "1.2.3.256": "", "1.2.3.4/32": "",
	} {
		if a, ok := ParseAddr(text); ok != (want != "") || ok && a.String() != want {
			t.Errorf("ParseAddr(%q) = %v, %t; want %q", text, a, ok, want)
		}
	}
	for text, want := range map[string]string{
		"010.1.2.3/8": "10.0.0.0/8", "::ffff:1.2.3.4/120": "1.2.3.0/24", "::ffff:1.2.3.4/64": "::/64", "fd00::1/64": "fd00::/64",
		"0.0.0.0/0": "0.0.0.0/0", "::/0": "::/0", "": "", "1.2.3.4": "", "1.2.3.4/33": "",
	} {
		if p, ok := ParsePrefix(text); ok != (want != "") || ok && p.String() != want {
			t.Errorf("ParsePrefix(%q) = %v, %t; want %q", text, p, ok, want)
		}
	}
}
