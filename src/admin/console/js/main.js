// Starts the console. Each view is a module of its own, and those about the fleet share one poller.

import { callApi } from "./api.js";
import { showBans } from "./bans.js";
import { showBudgets } from "./budgets.js";
import { startCustomerSearch } from "./customer.js";
import { find } from "./dom.js";
import { startExplain } from "./explain.js";
import { showHealth } from "./health.js";
import { showInstances } from "./instances.js";
import { showMostRefused } from "./most_refused.js";
import { startNavigation } from "./navigation.js";
import { showPermissions } from "./permissions.js";
import { showPolicy } from "./policy.js";
import { Poller } from "./poller.js";
import { showRates } from "./rates.js";
import { startSignIn } from "./sign_in.js";

/** @type {Poller<import("./api_types").Fleet>} */
const fleet = new Poller({ load: () => callApi("fleet"), pauseMs: () => 750, whileShown: find("#app", HTMLElement) });

startSignIn();
showPermissions();
startNavigation();
showHealth(fleet);
showRates(fleet);
showMostRefused(fleet);
showBudgets();
showInstances(fleet);
startCustomerSearch();
startExplain();
showBans();
showPolicy();
