"use strict";
// Unlike a cookie, localStorage is not shared with other ports of this host.
localStorage.sessionKey = document.currentScript.dataset.sessionKey;
location.replace("/");
